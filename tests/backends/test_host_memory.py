import psutil
import pytest

from fxsplit.backends import host_memory

V2 = {"job/memory.max": "1000", "job/memory.current": "700", "job/memory.stat": "anon 500\ninactive_file 200"}
V1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "700",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 150\ntotal_active_file 50",
}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def create(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_limits", host_memory._limits.__wrapped__)
    return create


@pytest.mark.parametrize(("membership", "files"), [("0::/job/step", V2), ("4:memory:/docker/a\n1:cpu:/", V1)])
def test_a_containers_limit_counts_and_its_cached_files_are_free(cgroups, membership, files):
    cgroups({"membership": membership, "job/step/memory.max": "max", **files})
    assert (host_memory.total_bytes(), host_memory.free_bytes()) == (1000, 500)


@pytest.mark.parametrize("files", [{}, {"membership": "0::/", "memory.max": "max"}])
def test_without_a_limit_the_whole_machine_counts(cgroups, files):
    cgroups(files)
    assert host_memory.total_bytes() == psutil.virtual_memory().total
