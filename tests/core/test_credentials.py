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
        "hf_DistilBert, hf_MegatronBertForQuestionAnswering, sk-learn-random-forest-small",
        "config_key=bs8_seq2048_tp2_fp16, compiler_pass=dead-argument-elimination, token=first, auth=basic",
        "max_tokens=128, time_to_first_token=0.2, eos_token=</s>, sort_key=length, use_auth=true",
        "meta-llama/Llama-3.1-8B-Instruct@main",
        "http://localhost:8000/v1/models/a@b",
        "KeyError: 'input_ids'",
    ],
)
def test_other_text_stays(text):
    assert message_without_credentials(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "Command '['python', 'b.py', '--password', 'Zq1']' returned 1",
        "DB_PASS=Zq1 MY_SERVICE_TOKEN=Zq1",
        r"{\"password\": \"Zq1\"}",
        "password=b'Zq1'",
        "cannot reach bob:Zq1@db.example.com:5432",
        "s3://bucket/key?X-Amz-Signature=Zq1",
        "https://hooks.slack.com/services/T0/B0/Zq1",
        "curl -u bob:Zq1 failed; mysql -h db -pZq1",
        "Cookie: a=b; session=Zq1",
    ],
)
def test_a_short_password_in_a_message_is_hidden(text):
    assert "Zq1" not in message_without_credentials(text)


def test_a_label_keeps_the_harmless_part_of_a_query():
    assert without_credentials("http://svc/search?size=10&sig=Zq1") == "http://svc/search?size=10&sig=[hidden]"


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
