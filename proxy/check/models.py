"""Each model that a request can reach, with its names and its price, and the entries that apply to none."""

from collections.abc import Iterator, Sequence

from proxy.catalog.catalog import Catalog
from proxy.catalog.resolved import ResolvedModel
from proxy.catalog.tags import untagged
from proxy.check.findings import Finding, ok, problem, warning
from proxy.config import Config, Price

MOST_NAMES = 8


def check_models(config: Config, catalog: Catalog, asked_for: Sequence[str]) -> Iterator[Finding]:
    prices_matter = any(_has_price(entry.model_fields_set) for entry in config.models.values())
    for model in catalog.served():
        if _has_price(model.settings.model_fields_set):
            yield ok(f"{_names(model, catalog)} costs {_price(model.settings.price, config.currency)}.")
        elif prices_matter:
            advice = 'Give it a `price` under `models`, or price "*". If it is free, write `price: {input: 0}`.'
            yield warning(f"{_names(model, catalog)} is served without a price, so it costs nothing.", advice)
        else:
            yield ok(f"{_names(model, catalog)} has no price, like every model here.")
    for name in asked_for:
        if not catalog.index.servers(catalog.resolve(name).routed_name):
            yield problem(f"No upstream serves {name}.")
    for name in catalog.unserved:
        typo = "If the name is misspelt, its price and tokenizer apply to nothing."
        yield warning(f"No upstream lists {name}, which is under `models`.", typo)


def _has_price(keys: set[str]) -> bool:
    return not keys.isdisjoint(("price", "price_changes"))


def _names(model: ResolvedModel, catalog: Catalog) -> str:
    others = sorted({untagged(name) for name in model.names if name in catalog} - {untagged(model.name)})
    notes = [f"also {', '.join(others[:MOST_NAMES])}"] if others else []
    notes += [f"served by {model.parent.name}"] if model.parent else []
    return f"{model.name} ({'; '.join(notes)})" if notes else model.name


def _price(price: Price, currency: str) -> str:
    cached = "" if price.cached_input is None else f" ({price.cached_input:f} cached)"
    audio = "" if price.audio_second is None else f", or {price.audio_second:f} a second of audio"
    return f"{price.input:f}{cached} in and {price.output:f} out, in {currency.upper()} a million tokens{audio}"
