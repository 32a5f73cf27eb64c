"""The reader of AMD machine code, which `make check-hip` runs, must find what it is there for."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts/check_amd_code.py"))
RIGHT = {
    "gfx942": """
        buffer_inv sc0 sc1 // 0000
        global_load_dwordx4 v[0:3], v[4:5], off nt
        global_store_dwordx4 v[4:5], v[0:3], off nt
        buffer_wbl2 sc0 sc1
        s_waitcnt vmcnt(0) lgkmcnt(0)
        flat_store_dwordx2 v[0:1], v[2:3] offset:8 sc0 sc1
        s_sleep 2
        global_load_dwordx2 v[2:3], v1, s[2:3] sc0 sc1
        s_waitcnt vmcnt(0)
        buffer_inv sc0 sc1
    """,
    "gfx90a": """
        buffer_invl2
        global_load_dwordx4 v[0:3], v[4:5], off glc slc
        global_store_dwordx4 v[4:5], v[0:3], off glc slc
        buffer_wbl2
        s_waitcnt vmcnt(0) lgkmcnt(0)
        flat_store_dwordx2 v[0:1], v[2:3] offset:8
        s_sleep 2
        global_load_dwordx2 v[2:3], v1, s[2:3] glc
        s_waitcnt vmcnt(0)
        buffer_invl2
    """,
}


def faults_of(code, architecture):
    dialect = SCRIPT["DIALECTS"][architecture]
    return list(SCRIPT["kernel_faults"]("CombineKernel", code.splitlines(), dialect))


@pytest.mark.parametrize("architecture", RIGHT)
def test_every_instruction_is_needed(architecture):
    lines = RIGHT[architecture].strip().splitlines()
    assert faults_of("\n".join(lines), architecture) == []
    for at, line in enumerate(lines):
        assert faults_of("\n".join(lines[:at] + lines[at + 1 :]), architecture), line


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("buffer_wbl2 sc0 sc1", "buffer_wbl2 sc1", "store of a flag"),
        ("s_sleep 2", "s_sleep 2\nbuffer_wbl2 sc0 sc1", "store of a flag"),
        ("buffer_inv sc0 sc1\n", "buffer_inv sc1\n", "load of a flag"),
        ("buffer_inv sc0 sc1 //", "buffer_inv sc1 //", "must start with"),
        ("s_sleep 2", "s_sleep 2\nglobal_store_dwordx2 v1, v[2:3] sc0 sc1", "store of a flag"),
        ("s_sleep 2", "s_sleep 2\nglobal_load_dwordx2 v[2:3], v1 sc0 sc1", "load of a flag"),
        ("s_sleep 2", "s_sleep 2\nglobal_load_dword v2, v1 nt", "16-byte loads"),
    ],
)
def test_a_weaker_instruction_is_found(right, wrong, fault):
    (found,) = faults_of(RIGHT["gfx942"].replace(right, wrong), "gfx942")
    assert fault in found


@pytest.mark.parametrize(
    ("before", "faults"),
    [
        ("global_load_ushort v1, v2, s[0:1] offset:413", 0),
        ("s_load_dword s3, s[4:5], 0x8", 1),
        ("s_mov_b64 s[4:5], s[0:1]\ns_load_dword s3, s[4:5], 0x8", 0),
        ("v_mov_b32_e32 v3, s5\nglobal_load_dword v1, v[2:3], off", 1),
        ("s_cbranch_execz 5", 1),
    ],
)
def test_only_parameters_are_read_before_the_first_acquire(before, faults):
    code = f"s_load_dwordx2 s[4:5], s[0:1], 0x0\n{before}\n{RIGHT['gfx942']}"
    assert len(faults_of(code, "gfx942")) == faults


@pytest.mark.parametrize(("spills", "lanes", "faults"), [(0, 64, 0), (5, 64, 1), (0, 32, 1)])
def test_spills_and_narrow_wavefronts_are_found(spills, lanes, faults):
    notes = f".name: _Z1f\n.vgpr_spill_count: {spills}\n.wavefront_size: {lanes}\n"
    assert len(list(SCRIPT["register_faults"](notes))) == faults
