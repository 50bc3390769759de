"""What `specc explain` says of an Ascend package, which keeps no plan: its builds and launches."""

from collections import Counter
from pathlib import Path

from specc.ascend.package.built import unbuilt
from specc.ascend.package.footprint import footprint_of
from specc.ascend.package.read import RankHome, atc_segments, read_package
from specc.report.text import Json, bytes_text, columns, labelled, paragraphs, titled


def package_data(folder: Path) -> Json:
    package = read_package(folder)
    ranks, names = range(len(package.variants[0].schedules)), [segment.name for segment in atc_segments(package)]
    variants, launches = [], dict.fromkeys(names, 0)
    for variant in package.variants:
        calls = [Counter(step.segment for step in it.steps if step.segment in launches) for it in variant.schedules]
        launches |= {name: max(launches[name], *(call[name] for call in calls)) for name in names}
        transfers = max(sum(step.HasField("transfer") for step in it.steps) for it in variant.schedules)
        variants.append(
            {
                "dims": dict(sorted(variant.dims.items())),
                "launches": max(it.total() for it in calls),
                "collectives": transfers,
            }
        )
    return {
        "soc": package.soc,
        "devices": len(ranks),
        "memory_bytes": max(footprint_of(RankHome(folder, package, rank)).memory for rank in ranks),
        "unbuilt": len(unbuilt(package, folder)),
        "variants": variants,
        "builds": [{"name": name, "launches": count} for name, count in launches.items()],
    }


def package_facts(data: Json) -> list[tuple[str, str]]:
    return [
        ("builds", f"{len(data['builds'])}, of which {data['unbuilt']} are still to be made"),
        ("launches", f"at most {max(variant['launches'] for variant in data['variants'])} a call"),
        ("memory", f"{bytes_text(data['memory_bytes'])} on the fullest NPU"),
    ]


def variant_rows(data: Json) -> list[list[str]]:
    rows = [["sizes", "launches", "collectives"]]
    for variant in data["variants"]:
        sizes = " ".join(f"{name}={size}" for name, size in variant["dims"].items()) or "fixed"
        rows.append([sizes, str(variant["launches"]), str(variant["collectives"])])
    return rows


def package_text(data: Json) -> str:
    facts = [("package", f"{data['devices']} x {data['soc']}"), *package_facts(data)]
    return paragraphs(labelled(facts), titled("variants", columns(variant_rows(data), "<>>")))
