"""Credentials and private results stay out of everything that others see."""

import json
from pathlib import Path

import pytest

from rankwise import history
from rankwise.history.dashboard import live
from rankwise.history.dashboard.content import Content
from rankwise.history.detect.policy import Policy
from rankwise.history.storage import tokens
from rankwise.history.storage.store import Store
from tests.histories import ask, plant, rows, serving, write

LEAKY = """model,hf_token,wandbApiKey,eos_token,status,text,latency (ms)
hf_T5_generate,hf_MADEUP,12345MADEUP,</s>,ok,,10
b,,,,failed,401 for https://bob:p@ss/MADEUP@example.invalid/x?sig=MADEUP,
c,,,,failed,"headers {'Authorization': 'Bearer MADEUP', 'api_key': 'x MADEUP'}",
d,,,,failed,train.py --password MADEUP failed with DB_PASSWD=MADEUP,
"""


def public_text(cli):
    for arguments in (("dashboard", "-o", "site"), ("export", "-o", "site/all.csv"), ("export", "-o", "site/all.json")):
        assert cli("history", *arguments).returncode == 0
    return "".join(path.read_text() for path in Path("site").rglob("*.*"))


def public_models():
    history.export("public.json")
    return sorted(json.loads(line)["model"]["name"] for line in Path("public.json").read_text().splitlines())


def test_credentials_are_not_stored_and_a_new_token_starts_no_series():
    for commit, word in (("a", "MADEUP"), ("b", "MADEUP2")):
        added = history.add(write("r.csv", LEAKY.replace("MADEUP", word)), commit=commit)
    assert added.warnings == ("In r.csv, hf_token and wandbapikey may hold a credential, and is left out.",)
    assert "MADEUP" not in str(rows("FROM results"))
    assert rows("SELECT model, params, count(*) FROM results WHERE value = 10 GROUP BY ALL") == [
        ("hf_T5_generate", "eos_token=</s>", 2)
    ]


def test_a_password_in_a_tests_name_is_hidden():
    test = {"name": "t[bob-MADEUP]", "params": {"user": "bob", "password": "MADEUP"}, "stats": {"median": 1}}
    history.add(write("r.json", json.dumps({"benchmarks": [test]})))
    assert public_models() == ["t[bob-[hidden]]"]


def test_credentials_that_a_store_already_has_are_not_shown(cli, monkeypatch):
    with monkeypatch.context() as unguarded:
        unguarded.setattr("rankwise.history.storage.rows.is_secret", lambda *_: False)
        unguarded.setattr("rankwise.history.storage.rows._shown", lambda _, text: text)
        history.add(write("r.csv", LEAKY), commit="a")
    assert "MADEUP" in str(rows("SELECT params, text FROM results"))
    text = public_text(cli)
    assert "MADEUP" not in text
    assert "401 for https://example.invalid/x" in text


@pytest.mark.parametrize("labels", [{"device": "phone"}, {"arch": "pool"}, {"device": "phone", "arch": "pool"}])
def test_a_label_does_not_publish_a_private_device(labels):
    text = "model,device,arch,latency (ms)\nopen,p,x,1\none,p (private),x,2\ntwo,p,x (Private),3\n"
    history.add(write("r.csv", text), labels=labels)
    assert public_models() == ["open"]


@pytest.mark.parametrize(
    "again",
    ["a,p,no,1\nb,p,yes,2\n", "a,p,no,1\nb,p (private),no,2\n", "b,p,TRUE,2\n", "b,p,x,2\nnew,p,1,3\n"],
    ids=["marked", "renamed", "alone", "with others"],
)
def test_a_row_that_is_added_again_as_private_is_hidden(again):
    heading = "model,device,private,latency (ms)\n"
    history.add(write("r.csv", heading + "a,p,no,1\nb,p,no,2\n"), commit="c1")
    history.add(write("r.csv", heading + again), commit="c1")
    assert {*public_models()} == {"a"}
    Store().compact()
    assert {*public_models()} == {"a"}


@pytest.mark.parametrize("again", ["a,,1\nsecret,1,2\n", "a,1,1\nsecret,1,2\n", "secret,1,2\n"])
@pytest.mark.parametrize("newest", [True, False])
def test_a_server_of_a_large_store_never_gives_what_was_just_hidden(monkeypatch, again, newest):
    monkeypatch.setattr(live, "_QUICK_S", -1)
    heading = "model,private,latency (ms)\n"
    history.add(write("r.csv", heading + "a,,1\nsecret,,2\n"), commit="c1")
    served = live.Live(Store(), lambda: Content(Store(), None, Policy(), False), pytest.fail)
    assert b"secret" in served.content(newest=False).file("index")
    history.add(write("r.csv", heading + again), commit="c1")
    content = served.content(newest)
    assert content is None or b"secret" not in content.file("index")


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--branch", "side"), 2)])
def test_a_site_with_nothing_left_to_show_is_emptied(cli, options, status):
    if options:
        plant({"open": [1]}, first=5)
    plant({"secret": [1, 2]}, branch="side")
    assert cli("history", "dashboard", "-o", "site", *options).returncode == 0
    assert "secret" in Path("site/data/index.js").read_text()
    plant({"secret": [1, 2]}, branch="side", private=True)
    assert cli("history", "dashboard", "-o", "site", *options).returncode == status
    assert sorted(path.name for path in Path("site").rglob("*.*")) == ["index.html", "index.js"]
    assert "secret" not in Path("site/data/index.js").read_text()


def test_an_upload_with_a_mistyped_key_is_refused():
    token = tokens.create(Store(), "box", private=False)
    with serving() as address:
        queries = ["privat=true", "Private=true", "private=false&private=true", "private"]
        statuses = [
            ask(f"{address}api/results?{query}", b"model,latency (ms)\nm,1\n", Authorization=f"Bearer {token}")[0]
            for query in queries
        ]
    assert statuses == [400, 400, 400, 201]
    assert rows("SELECT private FROM results") == [(True,)]
