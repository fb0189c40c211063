import gzip
import json
from pathlib import Path

import pytest

from rankwise import RankwiseError, history
from rankwise.history.storage import tokens
from rankwise.history.storage.store import Store
from tests.histories import ask, plant, rows, serving, write

GOOD = b"model,metric,value\nm,latency_ms,1\n"


def test_uploads(cli, monkeypatch):
    token = cli("history", "token", "create", "box").stdout.strip()
    quiet = tokens.create(Store(), "lab", private=True)
    assert all(token.encode() not in path.read_bytes() + bytes(path) for path in Path(".rankwise").rglob("*.*"))
    with serving("--max-upload-mib", "0.1") as address:
        assert address.startswith("http://127.0.0.1:")

        def post(data, token=token, query="commit=a&name=../../r.csv"):
            return ask(f"{address}api/results?{query}", data, Authorization=f"Bearer {token}")[0]

        assert [post(GOOD, ""), post(GOOD, token[:-1]), post(GOOD), post(GOOD)] == [401, 401, 201, 200]
        assert [post(b"junk"), post(GOOD + b"n,latency_ms,\n"), post(GOOD, query="setting=[]")] == [422, 422, 400]
        assert [post(GOOD * 3200), post(gzip.compress(GOOD + bytes(range(32, 127)) * 2000))] == [413, 413]
        assert [post(GOOD.replace(b"1", b"2")), post(GOOD.replace(b"m,l", b"secret,l"), quiet)] == [201, 201]
        monkeypatch.setenv("RANKWISE_TOKEN", token)
        assert (
            history.add(write("r.csv", GOOD.decode()), server=address, commit="b", labels={"dtype": "amp"}).added == 1
        )
        assert (json.loads(ask(f"{address}api/check")[1])["series"], "secret" in ask(f"{address}data/index.js")[1]) == (
            2,
            False,
        )
        assert cli("history", "token", "revoke", "box").returncode == 0
        with pytest.raises(RankwiseError, match=r"refused r.csv: The token is missing, unknown or revoked"):
            history.add("r.csv", server=address)
    assert rows("SELECT commit, value, dtype, runner, private FROM results ORDER BY added") == [
        ("a", 1, "", "box", False),
        ("a", 2, "", "box", False),
        ("a", 1, "", "lab", True),
        ("b", 1, "amp", "box", False),
    ]


@pytest.mark.parametrize("curl_first", [False, True])
def test_a_posted_file_goes_on_with_the_series_of_its_runner(monkeypatch, curl_first):
    monkeypatch.setenv("RANKWISE_TOKEN", token := tokens.create(Store(), "box", private=False))
    other = tokens.create(Store(), "other", private=False)
    with serving() as address:

        def post(token, commit):
            query = f"name=r.csv&commit={commit}&branch=main"
            assert ask(f"{address}api/results?{query}", GOOD, Authorization=f"Bearer {token}")[0] == 201

        def add():
            history.add(write("r.csv", GOOD.decode()), server=address, commit="b", branch="main")

        for upload in sorted([add, lambda: post(token, "a")], key=lambda upload: (upload is add) == curl_first):
            upload()
        assert rows("SELECT count(DISTINCT series), count(*) FROM results") == [(1, 2)]
        post(other, "c")
        assert rows("SELECT count(DISTINCT series) FROM results") == [(2,)]


def test_refusals_say_in_json_what_to_do():
    plant({"m": [1]})
    authorisation = {"Authorization": f"Bearer {tokens.create(Store(), 'box', private=False)}"}
    with serving("--max-upload-mib", "0.1") as address:
        status, answer = ask(f"{address}api/results?name=r.csv&commit=new", GOOD, **authorisation)
        assert (status, "branch= in the query" in json.loads(answer)["error"]) == (422, True)
        assert ask(f"{address}api/results?name=r.csv&commit=c0", GOOD, **authorisation)[0] == 201
        status, answer = ask(f"{address}api/results?branch=main", GOOD * 3200, **authorisation)
        assert (status, "0.1 MiB" in json.loads(answer)["error"]) == (413, True)


def test_private_results_change_no_public_byte(cli):
    def site():
        assert cli("history", "dashboard", "-o", "site").returncode == 0
        texts = {path: path.read_text() for path in Path("site").rglob("*.*")}
        return {path: text.partition('"content"')[2] or text for path, text in texts.items()}

    plant({"m/speedup": [1] * 10})
    history.add(write("host.csv", "model,metric,value,host,commit\nm,ms,crashed on box-7,box-7,c9\n"), branch="main")
    before = site()
    plant({"m/speedup": [9] * 12, "secret": [1] * 6 + [2] * 6}, private=True)
    assert cli("history", "dashboard", "-o", "site", "--private").returncode == 0
    assert "secret" in Path("site/data/index.js").read_text()
    assert site() == before
    assert "box-7" not in str(before)


def test_a_private_server_answers_only_to_this_machine(cli):
    plant({"secret": [1]}, private=True)
    assert "127.0.0.1 only" in cli("history", "serve", "--private", "--host", "0.0.0.0").stderr
    with serving("--private") as address:
        assert "secret" in ask(f"{address}data/index.js")[1]
        assert ask(f"{address}data/index.js", Host="example.com")[0] == 403
