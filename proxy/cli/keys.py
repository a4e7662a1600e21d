"""`tallygate keys`"""

import json
import re

import click

from proxy.config import LONGEST_NAME, is_name
from proxy.directory.credentials import digest_of, fingerprint, new_key


@click.group("keys")
def command() -> None:
    """Make API keys for tenants."""


@command.command("new")
@click.argument("tenant")
@click.option("--json", "as_json", is_flag=True, help="Print tenant, key, key_id and hash as one JSON object.")
def new(tenant: str, as_json: bool) -> None:
    """Print a new key for TENANT, and the hashed line for the config file. Nothing is stored."""
    tenant = tenant.strip()
    if not is_name(tenant):
        raise click.BadParameter(f"must be 1 to {LONGEST_NAME} printable characters", param_hint="TENANT")
    key = new_key()
    digest = digest_of(key)
    hashed, key_id = f"sha256:{digest.hex()}", fingerprint(digest)
    if as_json:
        click.echo(json.dumps({"tenant": tenant, "key": key, "key_id": key_id, "hash": hashed}))
        return
    name = tenant if re.fullmatch(r"\w[\w.-]*", tenant) else json.dumps(tenant, ensure_ascii=False)
    click.echo(f"The key for {tenant}. It is shown only this once:\n\n  {key}\n")
    click.echo(f"Add its hash to the config file. In reports its key_id is {key_id}.\n")
    click.echo(f'tenants:\n  {name}:\n    keys:\n      - "{hashed}"')
