"""Markdown tables of measurements."""

from statistics import mean, median


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def _rates(results: list[dict]) -> list[float]:
    return [result.get("steps_per_second") or result["samples_per_second"] for result in results]


def rate(results: list[dict]) -> float:
    return median(_rates(results))


def spread(results: list[dict]) -> str:
    rates = _rates(results)
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def over_seeds(values: list[float]) -> str:
    return f"{mean(values):.4g} ({', '.join(f'{value:.4g}' for value in values)})"
