import pytest

from dlprof.records.secrets import WITHHELD, Secrets


@pytest.mark.parametrize(
    "text",
    [
        "postgres://ann:hunter22@db/x",
        "s3://key:hunter22/x@bucket/y",
        "https://host/a.tar?X-Amz-Signature=hunter22&part=1",
        "https://host/a.tar?sv=1&sig=hunter22",
        "--api-key=hunter22",
        "host=db password=hunter22",
        "{'authToken': 'hunter22'}",
        "curl -H 'Authorization: Bearer hunter22'",
    ],
)
def test_a_credential_in_text_is_withheld(text):
    clean = Secrets().out_of_text(text)
    assert WITHHELD in clean
    assert "hunter22" not in clean


def test_names_and_flags_tell_what_is_secret():
    config = {"token": "abc", "auth": {"user": "ann"}, "args": ["--hf-token", "abc", "--lr", "3"]}
    assert Secrets().out_of(config) == {
        "token": WITHHELD,
        "auth": {"user": WITHHELD},
        "args": ["--hf-token", WITHHELD, "--lr", "3"],
    }


def test_what_only_looks_like_one_is_kept():
    config = {"pad_token": "<pad>", "max_tokens": 512, "key": "image", "use_auth": False}
    config |= {"url": "https://host:8080/a@b.tar?part=1", "tokenizer": "bert", "token": None}
    assert Secrets(config).out_of(config) == config


def test_a_given_secret_is_found_again_in_an_error():
    assert Secrets({"password": "hunter22"}).out_of_text("no hunter22") == f"no {WITHHELD}"
