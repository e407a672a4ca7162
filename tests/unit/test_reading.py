"""Files as people save them."""

import json
import os
import threading
import unicodedata

import pytest

from cases import CASES
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.files import read_prompts
from prefixstore.prompts.manifest import read_manifest
from prefixstore.prompts.placeholders import first_placeholders
from prefixstore.prompts.queries import read_queries
from prefixstore.prompts.text import MAX_FILE_BYTES

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le"]
TEXT = "Trie le café.\r\nMerci.\r\n"
QUERIES = ["Où est ma carte?", 'Paid twice, "again"']


@pytest.fixture
def save(tmp_path):
    def write(name, data, encoding="utf-8"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode(encoding))
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_prompt_reads_the_same_in_any_unicode_encoding(save, encoding):
    body = {"messages": [{"role": "system", "content": TEXT}]}
    files = [save("a.txt", TEXT, encoding), save("b.JSON", json.dumps(body | {"n": 2}), encoding)]
    assert [prompt.request() for prompt in read_prompts(files)] == [body, body]


def test_a_folder_gives_its_prompts_under_one_spelling_of_their_names(save, tmp_path):
    for name in (unicodedata.normalize("NFD", "mon café.txt"), "b.md", ".hidden.txt", "x.toml"):
        save(name, TEXT)
    assert [prompt.name for prompt in read_prompts([str(tmp_path)])] == ["b", "mon café"]
    save("b.txt", TEXT)
    with pytest.raises(PrefixStoreError, match="both be called 'b'"):
        read_prompts([str(tmp_path)])


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.txt", b" \r\n", "is empty"),
        ("p.txt", TEXT.encode("cp1252"), "Windows-1252"),
        ("p.txt", b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        ("p.txt", b"x" * (MAX_FILE_BYTES + 1), "limit of 16.0 MiB"),
        ("p.json", b'{"messages": [}', "line 1, column 15"),
        ("p.json", b"[" * 65 + b"]" * 65, "limit of 64"),
        ("p.json", b"[" * 100_000, "limit of 64"),
        ("p.json", b"1" * 5000, "too long"),
        ("p.json", b'{"text": "x"}', "not a request"),
        ("p.json", b'{"messages": ["x"]}', "Message 1"),
        ("p.json", b'{"prompt": "\\ud800"}', "surrogate"),
        ("p.json", b'{"prompt_token_ids": [1, -2]}', "whole numbers"),
        ("p.json", b'{"prompt_token_ids": [true]}', "whole numbers"),
        ("a\x1bb.txt", b"x", "control characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_file_is_refused_with_its_cause(save, name, data, cause):
    with pytest.raises(PrefixStoreError, match=cause):
        read_prompts([save(name, data)])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_manifest_finds_its_files_beside_itself(save, encoding):
    save("mon café.txt", TEXT)
    text = 'model = "m"\r\nvllm_args = ["--max-model-len", 99]\r\nhost_budget = "1.5 GiB"\r\n\r\n'
    text += '[[prompt]]\r\nfile = "mon café.txt"\r\nraw = true\r\npin = true\r\n'
    manifest = read_manifest(save("m.toml", text, encoding))
    assert (manifest.vllm_args, manifest.host_budget) == (("--max-model-len", "99"), 3 * 2**29)
    assert [(p.name, p.pin, p.request()) for p in manifest.prompts] == [
        ("mon café", True, {"prompt": TEXT})
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model = m", "line 1"),
        ('modle = "m"', "modle"),
        ('model = "m"\n[[prompt]]\nfile = "a.txt"\npin = "yes"', "pin"),
        ('model = "m"\n[[prompt]]\nfile = "absent.txt"', "absent.txt does not exist"),
        ('model = "m"\nhost_budget = "lots"', "not a size"),
        ("a" + ".a" * 40_000 + " = 1", "dots outside strings"),
        ('x = "#"\n[' + '"a".' * 40_000 + "a]", "dots outside strings"),
        ("x = [" + "1," * 1_000_001 + "]", "keys and values"),
        ('model = "m"\n[[prompt]]\nfile = "a\\u0000.txt"\nname = "a"', "zero byte"),
        ('model = "m\\u0000"', "zero byte"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_manifest_is_refused_with_its_cause(save, text, cause):
    with pytest.raises(PrefixStoreError, match=cause):
        read_manifest(save("m.toml", text))


def test_dots_in_a_manifests_strings_and_comments_are_not_counted(save):
    dots = "." * 2000
    words = [f'"\\"{dots}"', f"'{dots}'", f'"""\n"{dots}"""', f"'''\n'{dots}'''"]
    text = f'model = "m" # it\'s {dots}\nvllm_args = [{", ".join(words)}]'
    assert [word.strip("\"'") for word in read_manifest(save("m.toml", text)).vllm_args] == [
        dots
    ] * 4


@pytest.mark.parametrize(("names", "cause"), [(True, "limit of 512"), (False, "both be called")])
def test_one_large_file_listed_many_times_is_refused_unread(save, names, cause):
    os.truncate(save("big.txt", ""), 15_000_000)  # zero bytes, which reading would complain of
    tables = ('[[prompt]]\nfile = "big.txt"\n' + f'name = "{n}"\n' * names for n in range(200))
    with pytest.raises(PrefixStoreError, match=cause):
        read_manifest(save("m.toml", 'model = "m"\n' + "".join(tables)))


def test_a_pipe_is_read_only_if_it_is_named_on_the_command_line(save, tmp_path):
    os.mkfifo(tmp_path / "pipe.txt")
    manifest = save("m.toml", 'model = "m"\n[[prompt]]\nfile = "pipe.txt"')
    for read in (lambda: read_prompts([str(tmp_path)]), lambda: read_manifest(manifest)):
        with pytest.raises(PrefixStoreError, match=r"pipe\.txt is a pipe"):
            read()
    threading.Thread(target=save, args=["pipe.txt", "Text"]).start()
    assert "Text" in read_prompts([str(tmp_path / "pipe.txt")])[0].body


def chat(text):
    return {"messages": [{"role": "system", "content": "x"}, {"role": "user", "content": text}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.txt", '\r\nOù est ma carte?\r\n\r\nPaid twice, "again"'),
        ("q.csv", 'text,label\nOù est ma carte?,a\n"Paid twice, ""again""",b\n'),
        (
            "q.csv",
            'Export of May\r\n\r\nid; Text \r\n1;Où est ma carte?\r\n;\r\n2;Paid twice, "again"',
        ),
        ("q.csv", 'sep=|\nquery|n\nOù est ma carte?|1\nquery|n\nPaid twice, "again"|2\n'),
        ("q.tsv", 'n\tinput\r1\tOù est ma carte?\r2\tPaid twice, "again"\r'),
        ("q.jsonl", "My queries\n" + "\n\n".join(json.dumps({"text": q}) for q in QUERIES)),
        ("q.jsonl", json.dumps(QUERIES[0]) + "\r\n" + json.dumps({"body": chat(QUERIES[1])})),
    ],
)
def test_queries_read_the_same_however_they_were_saved(save, name, text, encoding):
    assert read_queries(save(name, text, encoding)) == QUERIES


def test_a_malformed_first_line_is_not_dropped(save):
    with pytest.raises(PrefixStoreError, match="Line 1"):
        read_queries(save("q.jsonl", '{"text": "a\n{"text": "b"}'))


def test_a_csv_that_would_have_to_be_guessed_at_is_refused(save):
    path = save("q.csv", "frage,label\nWo?,a\nWann, bitte?,b\n")
    with pytest.raises(PrefixStoreError, match="--column"):
        read_queries(path)
    with pytest.raises(PrefixStoreError, match=r"line 3 .* 3 cells"):
        read_queries(path, "Frage")


MESSAGES = [{"role": "system", "content": "Trie."}, {"role": "user", "content": "{{input}}"}]
YAML = "- role: system\r\n  content: Trie.\r\n- {role: user, content: '{{ note }}'}\r\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.yaml", YAML),
        ("p.prompt.YML", f"name: p\ncreated: 2026-01-02\nmessages:\n{YAML}"),
        ("p.jsonl", json.dumps({"messages": MESSAGES}) + "\n"),
        (
            "p.toml",
            "".join(
                f"[[messages]]\nrole = {m['role']!r}\ncontent = {m['content']!r}\n"
                for m in MESSAGES
            ),
        ),
    ],
)
def test_messages_are_read_as_messages_in_any_format(save, name, text, encoding):
    (prompt,) = read_prompts([save(name, text, encoding)])
    assert prompt.request() == {"messages": MESSAGES}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("You sort notes.", "end its name with .txt"),
        ("- role: system\n content: [", "line 2"),
        ("- role: system\n  content: yes", "needs text"),
        (
            "a: &a [1, 1]\n"
            + "".join(f"{'a' * n}b: &{'a' * n}a [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 40)),
            "aliases",
        ),
        ("a: !!bool abc", "cannot be read"),
        ("- role: user\n  content: {{input}}", "Put quotes"),
        ("system: Grade.\nprompt: 'Text: {{input}}'", "list of messages"),
        ("!!python/object:os.system x", "constructor"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_that_is_no_request_is_refused(save, text, cause):
    with pytest.raises(PrefixStoreError, match=cause):
        read_prompts([save("p.yaml", text)])


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('{"$defs": {"a": {"$ref": "#/$defs/a"}}, "properties": {}}', []),
        ("{'$schema': 'x', 'default':{}, 'pattern': '^[A-Z]{2}\\\\d{4}$'}", []),
        ('{"$defs": {}, "name": "$USER", "day": "{day}"}', ["{day}", "$USER"]),
        ('{"anyOf":[{}], "pattern": "\\\\p{L}a{3}"}\n$defs:', []),
        ("Greet {} at $place: now", ["{}", "$place"]),
    ],
)
def test_a_json_schema_holds_no_placeholders(text, found):
    assert [each.shown for each in first_placeholders(text)] == found


@pytest.mark.parametrize("header", ["", "id,text,verdict\n"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_column_can_be_given_by_its_number(save, header, delimiter):
    text = (header + (CASES / "checkers" / "no-header.csv").read_text()).replace(",", delimiter)
    file = save("q.csv", text)
    assert read_queries(file, "2") == [
        "Where is my parcel?",
        "Can I post paint?",
        "Is the depot open?",
        "Who signed for it?",
    ]
    with pytest.raises(PrefixStoreError, match="3 columns"):
        read_queries(file, "4")


def test_quotes_hide_delimiters_and_line_ends_from_a_numbered_column(save):
    assert read_queries(save("q.csv", '1,"a; b"\n2,"c; d"\n'), "2") == ["a; b", "c; d"]
    assert read_queries(save("q.csv", '1;"a\n\nb"\n\n2;c, d\n'), "2") == ["a\n\nb", "c, d"]
    with pytest.raises(PrefixStoreError, match="end of data"):
        read_queries(save("q.tsv", '1\t"a\n2\tb\n'), "2")


def test_a_label_in_a_file_with_no_header_is_not_taken_for_one(save):
    with pytest.raises(PrefixStoreError, match="--column"):
        read_queries(save("q.csv", "1,Where is it?,question\n2,Thanks,other\n"))
