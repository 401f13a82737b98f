import pytest

from dlprof.cli.results import publish
from dlprof.records.secrets import WITHHELD, Secrets
from dlprof.records.writer import Writer, atomic_path
from dlprof.wire import shared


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
        "curl -H 'Authorization: Token hunter22'",
        "{'Authorization': 'ApiKey hunter22'}",
        "Cookie: theme=dark; id=hunter22",
        "--password=a,hunter22",
        "--password=a hunter22",
        "run --password=a,hunter22 --lr 3",
        "DB_PASS=a;hunter22 python t.py",
        "pipe:curl -s -u bob:hunter22 https://host/a.tar",
        "curl -ubob:hunter22",
        "curl --user 'bob:a hunter22' x",
        "python t.py --token hunter22",
        "python t.py -password 'a hunter22'",
        "sh -c 'python t.py --verbose --wandb-key hunter22'",
        "wandb login hunter22hunter22hunter22",
        "--vendor-key hunter22hunter22hunter22",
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


@pytest.mark.parametrize(
    "given",
    [
        ["-password", "hunter22"],
        ["--dbpass", "hunter22"],
        ["curl", "-su", "bob:hunter22"],
        ["--storage_options", '{"anon": false, "key": "hunter22"}'],
        ["storage_options={key:hunter22}"],
        ["bash", "-c", "python t.py --token \\\n  hunter22"],
        ["--wandb-key", "hunter22"],
        ["curl", "-u", "bob:hunter22"],
        ["bash", "-c", "python t.py --token hunter22"],
        {"wandb_key": "hunter22"},
        {"wandb": {"key": "hunter22"}},
        {"db_pass": "hunter22"},
        {"hftoken": "hunter22"},
        {"dataset": {"storage_options": {"key": "hunter22"}}},
        {"headers": {"Authorization": "Token hunter22"}},
        ["+dataset.storage_options.key=hunter22"],
    ],
    ids=str,
)
def test_a_given_secret_is_withheld_there_and_wherever_it_turns_up(given):
    secrets = Secrets(given)
    assert "hunter22" not in str(secrets.out_of(given)) + secrets.out_of_text("denied: hunter22")


@pytest.mark.parametrize(
    "command",
    [
        "python -u train.py --image-key jpg --low-pass 8000 --pad-token <pad> --max-tokens 512",
        "docker run -u 1000:1000 image --url http://host:80/a --sort-key length_of_longest_text",
        "python -u C:\\work\\train.py --use-auth --pass 2 --sig 0.1 --bypass cache",
    ],
)
def test_an_innocent_command_is_kept_as_words_and_as_text(command):
    assert Secrets().out_of([command, *command.split()]) == [command, *command.split()]


def test_what_only_looks_like_one_is_kept():
    config = {"pad_token": "<pad>", "max_tokens": 512, "key": "image", "use_auth": False}
    config |= {"url": "https://host:8080/a@b.tar?part=1", "tokenizer": "bert", "token": None}
    assert Secrets(config).out_of(config) == config


def test_a_given_secret_is_found_again_in_an_error():
    assert Secrets({"password": "hunter22"}).out_of_text("no hunter22") == f"no {WITHHELD}"


def stored_line(tmp_path, source, calls=None):
    line = {"file": "a.py", "line": 1, "function": "f", "source": source, "calls": calls}
    return Writer(tmp_path).as_stored({"kind": "call_path", "frames": [line]})["frames"][0]


@pytest.mark.parametrize(
    "source",
    [
        'requests.get(url, auth=("bob", "hunter22"))',
        "post('https://hooks.example/services/T1/hunter22', json=row)",
        'connect(os.environ.get("DB", "hunter22"))',
        'f(rb"a\\"hunter22", """hunter22""")',
        'x = read(url)  # was auth=("bob", "hunter22")',
        'a_line_that_is_cut_short("hunter22',
        'users = ["hunter22"]',
        'if password == "hunter22": x = load(path)',
    ],
)
def test_no_literal_reaches_stored_source_or_a_stored_traceback(source, tmp_path):
    error = f'Traceback:\n  File "a.py", line 1, in f\n    {source}\nOSError: "kept"'
    stored = Writer(tmp_path / "run").as_stored({"kind": "trial", "error": error})["error"]
    assert "hunter22" not in stored + str(stored_line(tmp_path, source, calls=source))
    assert 'File "a.py"' in stored and stored.endswith('OSError: "kept"')


def test_keys_and_modes_stay_in_source(tmp_path):
    source = (
        """{"image": open(row['path'] + ".png", "rb").convert("RGB"), "y": row.get("y")}  # a"""
    )
    assert stored_line(tmp_path, source)["source"] == source


@pytest.mark.parametrize(
    "url",
    [
        "https://host/a/1.jpg?t=hunter22",
        "https://host/hunter22hunter22hunter22/1.jpg",
        "...a/1.jpg?w=3&u=hunter22",
    ],
)
def test_a_samples_url_keeps_only_its_name(url, tmp_path):
    stored = Writer(tmp_path).as_stored({"kind": "slow_sample", "file": url})["file"]
    assert "hunter22" not in stored and "1.jpg" in stored


def test_a_url_that_is_cut_to_fit_keeps_no_tail_of_its_token():
    page = shared.sample_page(0, 1, "https://host/1.mp4?token=" + "hunter22" * 200)
    assert b"hunter22" not in page and b"1.mp4" in page


def test_results_with_a_sample_of_the_data_are_private(tmp_path):
    example = {"kind": "example", "a": "text", "b": "other", "pictures": {}}
    Writer(tmp_path / "at once").write(example)
    publish([example], tmp_path / "gone", tmp_path / "published")
    for folder in (tmp_path / "at once", tmp_path / "published"):
        with atomic_path(folder / "report.html") as draft:
            draft.write_text("a page")
        assert [each.stat().st_mode & 0o777 for each in folder.iterdir()] == [0o600] * 2
