import pytest

from cost_models.catalogue import Catalogue, CatalogueError
from cost_models.compute import Kernel

CATALOGUE = Catalogue.load()

MINE = """\
[cards."My Card"]
memory_gib = 6
memory_gb_per_s = 200
float32_tflops = 5
pcie = "riser"

[links.riser]
gb_per_s = 1
latency_us = 100
"""


def card(name):
    return CATALOGUE.cards(name)[0]


@pytest.mark.parametrize(
    ("text", "key", "count"),
    [
        ("2x Titan Xp", "titanxp", 2),
        (" 2 X TITAN-XP ", "titanxp", 2),
        ("8\N{MULTIPLICATION SIGN}\N{NO-BREAK SPACE}A100 80GB", "a100-80gb", 8),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb", 1),
        ("a100 40 gb", "a100-40gb", 1),
        ("rtx4090", "rtx4090", 1),
        ("rtx4090:1", "rtx4090", 1),
        ("2x4090", "rtx4090", 2),
        ("3090x2", "rtx3090", 2),
        ("5060 Ti 16G", "rtx5060ti-16gb", 1),
        ("RTX 4070 Ti SUPER (16 GiB)", "rtx4070tisuper", 1),
        ("NVIDIA GeForce RTX 3090 24GB", "rtx3090", 1),
        ("Tesla T4 x2", "t4", 2),
    ],
)
def test_a_name_is_found_as_people_write_it(text, key, count):
    assert [each.key for each in CATALOGUE.cards(text)] == [key] * count


def test_every_entry_has_a_source_and_is_found_by_its_key():
    assert all(each.source and card(f"{each.key}:3") == each for each in CATALOGUE.card_by_name.values())
    assert all(each.source for each in CATALOGUE.link_by_name.values())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("rtx4O90", "Did you mean rtx4090"),
        ("RTX 4060 Ti", "rtx4060ti-8gb or rtx4060ti-16gb"),
        ("rtx3090 48GB", "rtx3090"),
        ("toaster", "It has gtx1070"),
        ("", "It has"),
        ("0x t4", "from 1 to 64"),
        ("1000000x t4", "from 1 to 64"),
    ],
)
def test_an_unknown_name_gets_suggestions_and_no_guess(text, said):
    with pytest.raises(CatalogueError, match=said):
        CATALOGUE.cards(text)


def test_a_kernel_takes_its_dtypes_share_of_the_published_peak():
    def seconds(name, dtype):
        return card(name).time_s([Kernel(flops=10**14, moved_bytes=0, dtype=dtype)])

    assert seconds("a100", "float32") == pytest.approx(100 / 19.5 / 0.7, rel=1e-3)
    assert seconds("a100", "bfloat16") == pytest.approx(100 / 312 / 0.7, rel=1e-3)
    assert seconds("t4", "bfloat16") == seconds("t4", "float32") > seconds("t4", "float16")


def test_a_link_is_as_fast_as_its_slower_card():
    old, new = card("v100"), card("h100")
    assert CATALOGUE.link(None, old, new) == CATALOGUE.link("PCIe 3.0", new, new)
    assert CATALOGUE.link("NVLink", new, old).bytes_per_s == pytest.approx(0.8 * 150e9)
    assert CATALOGUE.link("10 GbE", old, new).bytes_per_s == pytest.approx(0.8 * 10e9 / 8)
    assert CATALOGUE.link("InfiniBand NDR", old, new).bytes_per_s == pytest.approx(0.8 * 400e9 / 8)


@pytest.mark.parametrize(("name", "said"), [("nvlink", "t4 has no NVLink"), ("ethernet", "ethernet-1g or")])
def test_a_link_that_the_cards_lack_or_that_is_ambiguous_is_refused(name, said):
    with pytest.raises(CatalogueError, match=said):
        CATALOGUE.link(name, card("t4"), card("t4"))


@pytest.mark.parametrize("saved", [MINE.encode(), MINE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_users_add_their_own_cards_and_links(tmp_path, saved):
    (tmp_path / "mine.toml").write_bytes(saved)
    catalogue = Catalogue.load(tmp_path / "mine.toml")
    mine, _ = catalogue.cards("2x my-card")
    assert (mine.key, mine.memory_bytes) == ("mycard", 6 << 30)
    assert catalogue.link(None, mine, card("t4")).time_s(8e8) == pytest.approx(1.0001)


def test_a_users_entry_replaces_the_built_in_one_under_all_its_names(tmp_path):
    (tmp_path / "mine.toml").write_text(MINE.replace("My Card", "A100 80GB"))
    assert Catalogue.load(tmp_path / "mine.toml").cards("a100")[0].float32_tflops == 5


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (MINE.encode("utf-16"), "UTF-8"),
        (MINE.replace("= 6", "= 6,5").encode(), "line 2"),
        (MINE.replace("= 6", "= -6").encode(), "My Card.memory_gib"),
        (MINE.replace("= 6", "= nan").encode(), "My Card.memory_gib"),
        (MINE.replace("= 6", "= true").encode(), "My Card.memory_gib"),
        (MINE.replace("= 6", "= 6\nreserved_gib = 6").encode(), "reserved_gib"),
        (MINE.replace("latency_us", "latency_ms").encode(), "latency_ms: Unexpected field"),
        (MINE.replace("[cards", "[card").encode(), "card: Unexpected field"),
        (MINE.replace('= "riser"', '= "raiser"').encode(), "Did you mean riser"),
        (MINE.replace("My Card", "a,b").encode(), "only letters"),
        ((MINE + "[links.Riser]\ngb_per_s = 2").encode(), "both go by"),
        (b"#" * (2 << 20), "1 MiB"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, saved, said):
    if saved is not None:
        (tmp_path / "mine.toml").write_bytes(saved)
    with pytest.raises(CatalogueError, match=f"mine.toml.*{said}"):
        Catalogue.load(tmp_path / "mine.toml")
