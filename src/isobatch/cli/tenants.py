"""`isobatch tenants`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from isobatch.cli import options
from isobatch.cli.options import value
from isobatch.errors import SetupError, amount_of

log = logging.getLogger(__name__)

tenants = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Create and revoke a server's API keys, and set limits. A running server follows at once.",
)
File = Annotated[Path, Option("--tenants", metavar="FILE", help="The tenants file.")]


@tenants.command()
def create_key(
    file: File,
    name: Annotated[str | None, Argument(metavar="NAME", help="The tenant, who is added if new.")] = None,
    operator: Annotated[bool, Option("--operator", help="A key for metrics and everyone's usage.")] = False,
) -> None:
    """Print a new key. Only its hash is stored, so it cannot be shown again."""
    from isobatch.server.tenants import keyring

    if operator == (name is not None):
        raise SetupError("Give either a tenant's name or --operator.")
    print(keyring.create_key(file, name))


@tenants.command()
def revoke_key(
    file: File, key: Annotated[str, Argument(metavar="ID", help="The id that `list` shows, or the key.")]
) -> None:
    """Revoke a key. Its tenant's files and batches stay."""
    from isobatch.server.tenants import keyring

    log.info("Revoked a key of %s.", keyring.revoke_key(file, key) or "the operator")


@tenants.command()
def limit(
    file: File,
    name: Annotated[str, Argument(metavar="NAME", help="The tenant.")],
    requests_per_minute: Annotated[str | None, value("N", "Requests, uploads and new batches.")] = None,
    tokens_per_minute: Annotated[str | None, value("N", "Tokens of interactive requests.")] = None,
    queue: Annotated[str | None, value("N", "Requests that are open at once.")] = None,
    batches: Annotated[str | None, value("N", "Batches that have not ended.")] = None,
    storage: Annotated[str | None, value("SIZE", "Files and results, such as 5GB.")] = None,
    answer_tokens: Annotated[str | None, value("N", "Cut longer answers, as max_tokens would.")] = None,
) -> None:
    """Change a tenant's limits, and print them. The value none removes one."""
    given = {
        key: _amount(key, text)
        for key, text in locals().items()
        if key not in ("file", "name") and text is not None
    }
    import msgspec

    from isobatch.server.tenants import keyring

    limits = {"storage_bytes" if key == "storage" else key: each for key, each in given.items()}
    print(json.dumps(msgspec.to_builtins(keyring.set_limits(file, name, limits)), indent=2))


@tenants.command("list")
def list_keys(file: File) -> None:
    """Show each key's id, date and owner."""
    from isobatch.server.tenants import keyring

    for name, key in keyring.read_roster(file).owned_keys():
        print(options.printable(f"{key.id}  {key.created}  {name or '(operator)'}"))


def _amount(name: str, text: str) -> int | None:
    if text.lower() == "none":
        return None
    example = "5GB" if name == "storage" else "600 or 90k"
    return amount_of(name.replace("_", "-"), text, f"{example}, or none", name == "storage")
