"""What lets one built shim load into any program on any glibc."""

import re
import subprocess

import vgpu_shim
from support import need_program


def readelf(option):
    return subprocess.check_output(
        [need_program("readelf"), option, "--wide", vgpu_shim.shim_path()], text=True
    )


def dynamic_symbols():
    """Section and name of each, but for the null symbol."""
    rows = [line.split() for line in readelf("--dyn-syms").splitlines() if re.match(r" *[1-9]\d*:", line)]
    return [(row[6], row[7]) for row in rows]


def test_shim_needs_no_library_and_no_symbol_version():
    dynamic = readelf("--dynamic")
    assert "SYMTAB" in dynamic
    assert not re.findall(r"NEEDED|VERNEED|TEXTREL", dynamic)


def test_shim_has_no_undefined_symbol():
    assert [name for section, name in dynamic_symbols() if section == "UND"] == []


def test_shim_exports_only_audit_entry_points():
    names = {name for _, name in dynamic_symbols()}
    assert {"la_version", "la_objopen"} <= names
    assert {name for name in names if not name.startswith("la_")} == set()


def test_shim_has_no_tls_and_nothing_both_writable_and_executable():
    segments = readelf("--program-headers")
    assert "GNU_STACK" in segments
    assert not re.findall(r"^ *TLS .*|^.* RWE .*", segments, re.MULTILINE)
