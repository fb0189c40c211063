import pytest

from rankwise.core.credentials import message_without_credentials, without_credentials
from rankwise.core.settings import communication_settings

MADE_UP = "Ab1" * 8


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"bad credentials ({prefix}{MADE_UP})"
            for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "sk-", "xoxb-")
        ),
        f"s3://key:{MADE_UP}/+@bucket/run",
        f"redis://:{MADE_UP}@host:6379/0",
        f"GET https://example.com/a?X-Amz-Signature={MADE_UP}&x=1 failed",
        f"AWS_SECRET_ACCESS_KEY={MADE_UP} python x.py",
        f'{{"accessToken": "{MADE_UP}"}}',
        f"Authorization: Basic {MADE_UP}==",
        f"-----BEGIN RSA PRIVATE KEY-----\n{MADE_UP}\n",
    ],
)
def test_a_credential_is_hidden(text):
    assert MADE_UP not in without_credentials(text)


@pytest.mark.parametrize(
    "text",
    [
        "hf_DistilBert",
        "max_tokens=128, time_to_first_token=0.2, eos_token=</s>, sort_key=length, use_auth=true",
        "meta-llama/Llama-3.1-8B-Instruct@main",
        "http://localhost:8000/v1/models/a@b",
        "KeyError: 'input_ids'",
    ],
)
def test_other_text_stays(text):
    assert message_without_credentials(text) == text


def test_a_message_also_loses_what_only_looks_like_one():
    assert (
        message_without_credentials(f"Invalid token {MADE_UP}; id {MADE_UP * 2}")
        == "Invalid token [hidden]; id [hidden]"
    )


def test_only_known_settings_have_their_values_recorded():
    environment = {
        "NCCL_DEBUG": "INFO",
        "NCCL_NET_API_KEY": MADE_UP,
        "NCCL_SITE_THING": MADE_UP,
        "NCCL_TOPO_FILE": f"https://user:{MADE_UP}@example.com/topo.xml",
        "HOME": "/home/user",
    }
    assert communication_settings(environment) == {
        "NCCL_DEBUG": "INFO",
        "NCCL_NET_API_KEY": "(set)",
        "NCCL_SITE_THING": "(set)",
        "NCCL_TOPO_FILE": "https://example.com/topo.xml",
    }
