"""Reading shapes as people save them."""

import json
import random

import pytest

from grouped_fp8._tools.shapes import read_shapes

EXPECTED = [(16, 512, 2048, 5120), (1, 64, 128, 256)]
CLEAN = "m,n,k,g\n512,2048,5120,16\n64,128,256,1\n"


def read(tmp_path, content, name="shapes.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(shape.G, shape.M, shape.N, shape.K) for shape in read_shapes(str(tmp_path / name), **options)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ", "   ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n,,,\n", ",\n")),
        '\ufeffsep=;\nMy shapes\n\nK;Note;G;N;M\n5120;"a;\nb";16;2048;512,0\n# idle\n256;#2;1;128;64',
        CLEAN + "m,n,k,g\n",
        *(CLEAN.replace("g", name) for name in ("experts", "Groups", "num_experts", "# Local experts", "group count")),
        CLEAN.replace("g", "experts") + "m,n,k,experts\n",
        "m,n,k,g,experts,batch\n512,2048,5120,16,128,4\n64,128,256,1,8,4",
        CLEAN + "#1,2,3,4\n# 1,2,3,4\n#idle,,,\n# one, two, three",
        "name,m,n,k,g,note\n# one, two, three\n#1,512,2048,5120,16\n#N/A,64,128,256,1",
        "m,n,k,g,name\n512,2048,5120,16,up\n64,128,256,1,\n576,2176,5376,17,Total",
        "name,m,n,k,g\ncafé,512.0,2048,5120,16\n#2,64,128,256,1".encode("cp1252"),
    ],
)
def test_forms_of_one_table(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


def test_g_is_optional(tmp_path):
    assert read(tmp_path, "N,M,K\n128,64,256") == read(tmp_path, "N,M,K,group\n128,64,256,up") == EXPECTED[1:]


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ("no header row", ""),
        ("no header row .* UTF-8", CLEAN.encode("utf-16")),
        ("no shapes", "m,n,k\n"),
        ("two columns named m", "m,n,k,M\n1,2,3,4"),
        ("'experts' and 'groups' could both count", "m,n,k,experts,groups\n1,2,3,4,5"),
        *((f"line 2: the column '{name}' may count", f"m,n,k,{name}\n1,2,3,4") for name in ("e", "group", "expert no")),
        ("line 2: n must be a whole number .* '2.048'", "m;n;k\n1;2.048;3"),
        ("line 2: n must be a whole number .* '2,000'", "m;n;k\n1;2,000;3"),
        *(
            (f"line 4: m must be a whole number .* '{cell[:4]}", f"{CLEAN}{cell},{rest}")
            for cell in ("#N/A", "#DIV/0!", "#WERT!", "#####")
            for rest in ("2,3,4", "2,3", "2", ",,", f"{cell},{cell},{cell}")
        ),
        ("line 2: m must be a whole number .* '#N/A'", "name,m,n,k\n#2,#N/A,#N/A,#N/A"),
        ("line 2: n must be a whole number", "name,m,n,k\n#2,64"),
        ("line 2 has 4 cells", "m,n,k\n1,2,048,3"),
        ("line 3: g must be a whole number", "m,n,k,g\n1,2,3,4\n1,2,3"),
        ("line 2: m must be from 1", "m,n,k\n0,2,3"),
        ("line 2: the number of groups G must be from 1 to 4096", "m,n,k,g\n1,2,3,4097"),
        ("not valid CSV", 'm,n,k,note\n1,2,3,"open\n4,5,6,x\n'),
        ("larger than the limit", "\n" * (5 << 20)),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_name_the_cause(tmp_path, message, content):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "config",
    [
        {"num_experts": 8, "moe_intermediate_size": 96, "intermediate_size": 7},
        {"n_routed_experts": 8, "moe_intermediate_size": 96, "num_local_experts": None},
        {"num_local_experts": 8, "intermediate_size": 96},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_model_configs(tmp_path, config, nested):
    config = config | {"hidden_size": 64, "num_experts_per_tok": 2}
    text = json.dumps({"text_config": config} if nested else config)
    assert read(tmp_path, text, "config.json", tokens=[5], tp=2, ep=4) == [(2, 10, 96, 64), (2, 10, 64, 48)]
    assert len(read_shapes(str(tmp_path))) == 12
    with pytest.raises(ValueError, match="tp must divide"):
        read_shapes(str(tmp_path), tp=5)


def test_sizes_that_differ_by_layer(tmp_path):
    config = {"num_experts": 8, "moe_topk": [1, 2, 2], "hidden_size": 64, "moe_intermediate_size": [96, 32, 32]}
    shapes = read(tmp_path, json.dumps(config), "config.json", tokens=[5])
    assert shapes == [(8, 5, 192, 64), (8, 5, 64, 96), (8, 10, 64, 64), (8, 10, 64, 32)]
    with pytest.raises(ValueError, match="differ in length"):
        read(tmp_path, json.dumps(config | {"moe_topk": [1, 2]}), "config.json")


def test_a_dense_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a mixture-of-experts config"):
        read(tmp_path, '{"hidden_size": 64, "intermediate_size": 96}', "config.json")


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("shapes.csv", CLEAN),
        ("config.json", '{"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 96}'),
    ],
)
def test_damaged_files_are_read_or_refused(tmp_path, name, original):
    rng, outcomes = random.Random(0), set()
    pieces = [b"", b"-", b"0", b"9" * 30, b"1e9", b"null", b'"', b"\0", b"\xff", b"\r", b",", b"[", b"\xd9\xa3"]
    for _ in range(2000):
        content = original.encode()
        for at in (rng.randrange(len(content)) for _ in range(rng.randint(1, 3))):
            content = content[:at] + rng.choice(pieces) + content[at + rng.randrange(3) :]
        try:
            outcomes.add(all(0 < size < 2**31 for shape in read(tmp_path, content, name) for size in shape))
        except ValueError as error:
            outcomes.add("refused" if type(error) is ValueError else error)
    assert outcomes == {True, "refused"}
