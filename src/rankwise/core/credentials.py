"""Tells credentials by their names and shapes, and takes them out of text that others will see.

A label or a parameter loses only what is surely one, since two that are hidden can no longer be told apart. A message
also loses what merely may be.
"""

import re

from rankwise.core.urls import without_login, without_secrets

HIDDEN = "[hidden]"

_SURE_NAME = re.compile(
    r"(?:secret(?:_?key)?|pass(?:word|wd|phrase)|api_?key|(?:api|access|auth)_?token)(?:_id|_value)?$|"
    r"(?:^|_)(?:pwd|credentials?|creds|authorization|bearer|cookie|jwt|dsn|pat|webhook(?:_url)?|"
    r"(?:db|user|admin|root|redis|smtp|proxy)_?pass|(?:access|account|private|license|session|wandb|openai|ssh)_?key|"
    r"(?:hf|hub|gh|github|gitlab|ci|job|session|refresh|security|tracking|bot)_?token)(?:_id|_value|_header)?$"
)
# Its value is one unless it is a plain word or a number, as in token=first or auth=basic.
_LIKELY_NAME = re.compile(r"token|auth|sig|(?:.+_)?signature")
# Its value is one if it looks random. Most are settings, such as eos_token or sort_key.
_POSSIBLE_NAME = re.compile(r"(?:.+_)?(?:token|key|pass)")
_RANDOM_RUN = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]{0,200}\d)(?=\d{0,200}[A-Za-z])[A-Za-z0-9]{16,}")
_KNOWN_PREFIX = re.compile(r"(?:hf|gh[pousr])_|(?:xox.|glpat)-|sk-(?![a-z]+-)")
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|"
    r"sk-(?:[\w-]{0,100}?[_-])?[A-Za-z0-9]{16}[\w-]*|xox[abeprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|"
    r"wandb_v1_\w{20,}|nvapi-[\w-]{20,}|eyJ[\w-]{8,4000}\.[\w-]{8,4000}\.[\w-]*"
    r")|-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,30}-----)?"
)
_WORDS_OF_A_MODEL = 0.7  # the share of a name such as hf_AlbertForMaskedLM that is words, and of no random text
# A name, and the value after `=`, `:` or a flag, through any quotes, escapes and commas of a printed list.
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?P<name>--[\w-]{1,60}(?=[\\'\", ])|[\w.-]{1,60}(?=\\*['\"]? ?[=:]))\\*(?!\\)['\"]? ?[=:,]? {0,8}"
    r"(?=(?:b?\\*(?P<quote>['\"]))?(?P<value>(?(quote)[^'\"]{1,4000}|[^\s,;&'\"]{1,4000})))"
)
# In each, the first group stays.
_AFTER_A_MARK = re.compile(
    r"(\bBearer |\bAuthorization['\"]?[:=] ?['\"]?(?:Basic |Token ))[\w+/=.~-]{4,}|"
    r"(hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)[^\s'\"]+",
    re.IGNORECASE,
)
_IN_A_MESSAGE = re.compile(
    r"(\b(?i:cookie): )[^\n'\"]+|"
    r"((?<![^\s'\"(=])(?:(?:-u|--user) [\w.-]{1,64}:|[\w.-]{1,64}:(?=[^\s@/]{1,200}@[\w-]+[.:])))[^\s@'\"]+|"
    r"(\bmysql\w*\b[^\n]{0,200}? -p)[^\s'\"]+|"
    r"(\b(?!(?:BOS|EOS|PAD|UNK|MAX)_)[A-Z][A-Z0-9_]{0,60}_(?:TOKEN|KEY|PASS)=)[^\s'\"]+|"
    r"()(?<![A-Za-z0-9])(?=[A-Za-z]{0,200}\d)(?=\d{0,200}[A-Za-z])[A-Za-z0-9]{32,}"
)
_WORD_AFTER_NAME = re.compile(r"\b((?i:token|key|password|secret)(?: is| was| provided)?:? +['\"]?)([^\s,;'\"]+)")


def is_secret(name: str, value: str) -> bool:
    """Whether a setting or a column of that name holds a credential."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", name[-200:]).strip("_").lower()
    if value.startswith(HIDDEN) or value.lower() in ("true", "false", "none"):
        return False
    if _SURE_NAME.search(words):
        return True
    if _LIKELY_NAME.fullmatch(words):
        return not re.fullmatch(r"[a-z]{1,12}|\d{1,6}", value)
    return bool(_POSSIBLE_NAME.fullmatch(words)) and _looks_random(value)


def _looks_random(value: str) -> bool:
    return bool(_RANDOM_RUN.search(value) or _KNOWN_PREFIX.match(value)) and not _is_words(value)


def without_credentials(text: str) -> str:
    text = _SHAPES.sub(lambda found: found[0] if _is_words(found[0]) else HIDDEN, without_login(text))
    text = _AFTER_A_MARK.sub(_mark_alone, text)
    pieces, copied = [], 0
    for found in _ASSIGNMENT.finditer(text):
        if found.start("value") >= copied and is_secret(found["name"], found["value"]):
            pieces += [text[copied : found.start("value")], HIDDEN]
            copied = found.end("value")
    return "".join([*pieces, text[copied:]])


def message_without_credentials(text: str) -> str:
    text = _WORD_AFTER_NAME.sub(lambda found: found[1] + HIDDEN if _looks_random(found[2]) else found[0], text)
    return without_credentials(_IN_A_MESSAGE.sub(_mark_alone, without_secrets(text)))


def _mark_alone(found: re.Match[str]) -> str:
    return "".join(filter(None, found.groups())) + HIDDEN


def _is_words(text: str) -> bool:
    """Models in benchmarks are named like Hugging Face's tokens."""
    return text.startswith("hf_") and sum(map(len, re.findall("[A-Z][a-z]{2,}", text))) >= _WORDS_OF_A_MODEL * len(
        text[3:]
    )
