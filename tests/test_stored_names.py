"""Fingerprints hash these fields by name, and leave out their defaults.

stored_names.json has what releases wrote. Add to it, and never change an entry: to rename a field in Python,
keep its stored name with `msgspec.field(name=...)`.
"""

import json
from pathlib import Path

import msgspec
import pytest

import isobatch
from isobatch.jobs.inputs.table_spec import TableSpec
from isobatch.kernels import numerics
from isobatch.loading import saved
from isobatch.models.registry import FAMILIES
from isobatch.protocol.conventions import Conventions

STORED = json.loads(Path(__file__).with_name("stored_names.json").read_text())
HASHED = FAMILIES | {"question": TableSpec, "conventions": Conventions}


def stored_fields(kind):
    """Each field's path, nested ones included, with its default."""
    found = {}

    def visit(info, path):
        for field in getattr(info, "fields", ()):
            plain = not (field.default is msgspec.NODEFAULT or isinstance(field.default, msgspec.Struct))
            found[name := path + field.encode_name] = json.dumps(field.default) if plain else ""
            visit(field.type, f"{name}.")
        for member in getattr(info, "types", ()):
            visit(member, path)

    visit(msgspec.inspect.type_info(kind), "")
    return {f"{name}={default}" for name, default in found.items()}


@pytest.mark.parametrize("name", HASHED)
def test_no_stored_name_or_default_has_changed(name):
    assert set(STORED[name]) <= stored_fields(HASHED[name])


def test_the_control_with_a_renamed_field_fails():
    class Renamed(Conventions, rename={"moves_system": "hoists_system"}):
        moves_system: bool = True

    assert not set(STORED["conventions"]) <= stored_fields(Renamed)


def test_a_saved_cost_keeps_its_name(tiny, monkeypatch):
    monkeypatch.setattr("isobatch.machine.cpu_name", lambda: "a CPU")
    monkeypatch.setattr("isobatch.machine.usable_cores", lambda: 2)
    monkeypatch.setattr(saved, "choose_variant", lambda: "portable")
    monkeypatch.setattr(numerics, "KNOWN", [each for each in numerics.KNOWN if each.version == 1])
    assert (
        isobatch.LLM(tiny, precision="int8")._service.loaded.cost_path.name == "d2d80cb2600bb0aa5127a503.json"
    )
