"""The post's own figures, drawn from a run."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.collections import PolyCollection

from circuit_claims.record.schema import Run
from circuit_claims.spec.request import Measurement, Token
from circuit_claims.swap.protocol import FEW_GROUPS
from circuit_claims.views import drawing as d
from circuit_claims.views.drawing import Drawing

_MAX_ROWS = 48


def figures(run: Run) -> Iterator[Drawing]:
    study = run.resolved_study
    if len(study.groups) > FEW_GROUPS:
        return
    found = {(m.member, m.condition): m for m in run.measurements}

    def pick(keys: Sequence[tuple[str, str]]) -> list[Measurement]:
        return [found[key] for key in keys if key in found][:_MAX_ROWS]

    for member, other in study.headline_pairs:
        if len(pair := pick([(member, "baseline"), (member, f"swap:{other}")])) == 2:
            yield _diagram(run, *pair)
    clean = pick([(member, "baseline") for member in study.members])
    negated = pick([(member, f"negate:{own}") for member, own in study.members.items()])
    swapped = pick([(member, f"swap:{other}") for member, other in study.pairs])
    if clean and any(values for values in clean[0].activations.values()):
        yield _activations(run, clean)
    legend = "Blue tokens begin the member's own answer; on the right is the whole prediction."
    for name, caption, rows in (
        ("baseline", f"Top tokens with no edit. {legend}", clean),
        ("negation", "Top tokens with the member's own supernode negated.", negated),
        ("swap", "Top tokens after the swap. Orange tokens begin the injected answer.", swapped),
    ):
        if rows:
            yield d.finish(_predictions(run, rows), name, caption)


def _colour(run: Run, measurement: Measurement, token: Token) -> str:
    study = run.resolved_study
    kind, _, group = measurement.condition.partition(":")
    if token.spells == study.groups[study.members[measurement.member or ""]].answer:
        return d.OWN
    return d.INJECTED if kind == "swap" and token.spells == study.groups[group].answer else d.NEUTRAL


def _text(token: Token) -> str:
    return d.label(token.text.replace(" ", "\u2423"), 12)


def _bars(ax: Any, bars: list[tuple[float, float, float, str]]) -> None:
    """Each is a row, a start, a length and a colour."""
    corners = [[(x, y - 0.42), (x + w, y - 0.42), (x + w, y + 0.42), (x, y + 0.42)] for y, x, w, _ in bars]
    ax.add_collection(PolyCollection(corners, facecolors=[bar[3] for bar in bars], edgecolors="white"))


def _predictions(run: Run, rows: list[Measurement]) -> Any:
    many = len(run.resolved_study.groups) > 2 and rows[0].condition.startswith("swap:")
    names = [d.label(f"{m.member} \u2192 {m.condition[5:]}" if many else str(m.member)) for m in rows]
    ax = d.axes(0.23 * len(rows), d.margin_for(names))
    bars = []
    for y, measurement in enumerate(rows):
        x = 0.0
        for token in measurement.top_tokens:
            if token.p is None:
                ax.text(0.01, y, f"{_text(token)} (probability not published)", va="center", size=7.5)
                continue
            bars.append((float(y), x, token.p, _colour(run, measurement, token)))
            fitting = [t for t in (f"{_text(token)} {token.p:.2f}", _text(token)) if 0.017 * len(t) < token.p]
            if fitting:
                ax.text(x + token.p / 2, y, fitting[0], ha="center", va="center", size=7.5)
            x += token.p
        ax.text(
            1.02,
            y,
            d.label(measurement.prediction, 10) + " (tie)" * (measurement.lead == 0),
            va="center",
            weight="bold",
        )
    _bars(ax, bars)
    ax.set(xlim=(0, 1.2), xticks=[0, 0.5, 1], xlabel="probability")
    ax.spines["bottom"].set_bounds(0, 1)
    d.name_rows(ax, names)
    return ax


def _activations(run: Run, rows: list[Measurement]) -> Drawing:
    watches = [watch for watch in rows[0].watch if watch.features]
    values = [[abs(a) for watch in watches for a in m.activations[watch.name]] for m in rows]
    names, features = [d.label(str(m.member)) for m in rows], [f for watch in watches for f in watch.features]
    ax = d.axes(0.23 * len(rows), d.margin_for(names), bottom=0.6, top=0.3)
    roomy = len(features) <= 18
    d.heat(
        ax,
        values,
        [[f"{a:.0f}" if a >= 10 else f"{a:.2g}" if a else "" for a in row] for row in values if roomy],
    )
    d.name_rows(ax, names)
    d.name_columns(ax, [f"{layer}/{index}" for layer, index in features], rotation=90, size=7 if roomy else 5)
    start = -0.5
    for watch in watches:
        ax.text(start + len(watch.features) / 2, -0.75, d.label(watch.name), ha="center", weight="bold")
        if start > 0:
            ax.axvline(start, color=d.INK, linewidth=1)
        start += len(watch.features)
    size = "Activation" if run.resolved_subject.transcoders else "Absolute activation"
    return d.finish(
        ax, "activations", f"{size} of each feature (layer/index) at the last token. The palest is zero."
    )


def _diagram(run: Run, before: Measurement, after: Measurement) -> Drawing:
    study, member = run.resolved_study, before.member or ""
    own, other = study.members[member], after.condition.removeprefix("swap:")
    ax = d.axes(2.9, left=0.15, bottom=0.05, top=0.05)
    ax.set(xlim=(0, 2), ylim=(11.6, -1.6))
    ax.set_axis_off()
    edited = {
        own: f"set to {study.scales.negate:g} \u00d7 clean",
        other: f"set to {study.scales.inject:+g} \u00d7 donor",
    }
    clean = {group: f"activation {sum(map(abs, before.activations.get(group, ()))):.0f}" for group in edited}
    for x, title, measurement, states in (
        (0.0, "Before", before, clean),
        (1.0, "After the swap", after, edited),
    ):
        ax.text(
            x + 0.5,
            -1.1,
            f"{title}: {d.label(measurement.prediction, 14)}",
            ha="center",
            weight="bold",
            size=10,
        )
        bars = []
        for y, token in enumerate(measurement.top_tokens[:5]):
            bars.append((float(y), x + 0.3, 0.55 * (token.p or 0), _colour(run, measurement, token)))
            ax.text(x + 0.28, y, _text(token), ha="right", va="center")
            ax.text(x + 0.31 + 0.55 * (token.p or 0), y, f"{token.p or 0:.2f}", va="center", size=7.5)
        _bars(ax, bars)
        driving = own if measurement is before else other
        for dx, group, colour in ((0.27, own, d.OWN), (0.73, other, d.INJECTED)):
            box = {
                "boxstyle": "round,pad=0.45",
                "fc": colour if group == driving else "white",
                "ec": "#8a90a0",
            }
            ax.text(
                x + dx,
                7.4,
                f"{d.label(group, 18)}\n{states[group]}",
                ha="center",
                va="center",
                bbox=box,
                size=8,
            )
        arrow = {"arrowstyle": "-|>", "color": d.INK}
        ax.annotate("", (x + 0.5, 4.7), (x + (0.27 if driving == own else 0.73), 6.3), arrowprops=arrow)
        ax.annotate("", (x + 0.3, 8.5), (x + 0.5, 10.2), arrowprops=arrow)
        ax.text(x + 0.5, 10.9, d.label(measurement.prompt[-42:], 44), ha="center", va="center", size=8)
    return d.finish(
        ax, "headline", f"{member}: prompt, supernodes and top tokens, before and after the swap."
    )
