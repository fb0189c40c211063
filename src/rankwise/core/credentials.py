"""Tells credentials by their names and shapes, and takes them out of text that others will see."""

import re

from rankwise.core.urls import without_secrets

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"(?:secret(?:_?key)?|pass(?:word|wd|phrase)|api_?key|(?:api|access|auth)_?token)(?:_id|_value)?$|"
    r"(?:^|_)(?:pwd|credentials?|creds|auth|authorization|bearer|cookie|jwt|dsn|"
    r"(?:access|account|private|license|session|wandb|openai|ssh)_?key|"
    r"(?:hf|hub|gh|github|gitlab|ci|job|session|refresh|bot)_?token|pat)(?:_id|_value|_header)?$"
)
# These can also be a model's settings, such as eos_token or sort_key, so the value decides.
_POSSIBLE_NAME = re.compile(r"(?:^|_)(?:token|key|sig|signature|pass)$")
_KEY_LIKE = re.compile(
    r"(?=.*[A-Za-z])(?:(?=.*\d)[\w+/=.~-]{16,}|[\w+/=.~-]{24,}|(?:hf|gh[pousr]|sk|xox.|glpat)[_-]\w+)"
)
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|sk-[\w-]{20,}|"
    r"xox[abeprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v1_\w{20,}|nvapi-[\w-]{20,}|"
    r"eyJ[\w-]{8,4000}\.[\w-]{8,4000}\.[\w-]*"
    r")|-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,30}-----)?"
)
_AUTHORIZATION = re.compile(
    r"\b(Bearer |Authorization['\"]?[:=] ?['\"]?(?:Basic |Token ))[\w+/=.~-]{4,}", re.IGNORECASE
)
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?P<name>--[\w-]{1,60}(?= )|[\w.-]{1,60}(?=['\"]? ?[=:]))['\"]? ?[=:]? ?"
    r"(?=(?P<quote>['\"])?(?P<value>(?(quote)[^'\"]{1,4000}|[^\s,;&'\"]{1,4000})))"
)
# Within a message, a long run of letters and digits is more likely a credential than anything that its reader needs.
_IN_A_MESSAGE = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]{0,200}\d)(?=\d{0,200}[A-Za-z])[A-Za-z0-9]{32,}")
_WORD_AFTER_NAME = re.compile(
    r"\b((?:token|key|password|secret)(?: is| was| provided)?:? +['\"]?)([^\s,;'\"]+)", re.IGNORECASE
)


def is_secret(name: str, value: str) -> bool:
    """Whether a setting or a column of that name holds a credential."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", name).strip("_").lower()
    if _SECRET_NAME.search(words):
        return value.lower() not in ("true", "false", "none", HIDDEN)
    if words == "token":
        return value != HIDDEN and not value.isdecimal()
    return bool(_POSSIBLE_NAME.search(words) and _KEY_LIKE.fullmatch(value))


def without_credentials(text: str) -> str:
    text = _AUTHORIZATION.sub(rf"\1{HIDDEN}", _SHAPES.sub(HIDDEN, without_secrets(text)))
    pieces, copied = [], 0
    for found in _ASSIGNMENT.finditer(text):
        if found.start("value") >= copied and is_secret(found["name"], found["value"]):
            pieces += [text[copied : found.start("value")], HIDDEN]
            copied = found.end("value")
    return "".join([*pieces, text[copied:]])


def message_without_credentials(text: str) -> str:
    """For a failure's text, where hiding too much does little harm."""
    text = _WORD_AFTER_NAME.sub(lambda found: found[1] + HIDDEN if _KEY_LIKE.fullmatch(found[2]) else found[0], text)
    return _IN_A_MESSAGE.sub(HIDDEN, without_credentials(text))
