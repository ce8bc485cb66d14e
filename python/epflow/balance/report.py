"""The report: one page, without scripts, that loads nothing from elsewhere."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

import numpy as np

from .charts import Series, balance_chart, heat_map, rank_chart
from .planner import Floats
from .study import Study, Sweep, sweep_spare_slots

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def report_page(study: Study, source: str) -> str:
    """`source` names the files that the loads came from."""
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    sweep = sweep_spare_slots(study)
    notes = "".join(f'<p class="note">Note: {escape(note)}.</p>' for note in study.notes)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>Expert placement for {escape(source)}</title>
<style>{style}</style>
</head>
<body>
<h1>Expert placement</h1>
<p class="faint">{escape(source)}<br>{study.shape}</p>
{_summary(study)}
{notes}
{_spare_slots(study, sweep)}
{_decode(study, sweep)}
{_rank_loads(study)}
{_expert_loads(study)}
{_layers(study)}
</body>
</html>
"""


def _over_mean(loads: Floats) -> Floats:
    """A layer without load counts as even."""
    mean = loads.mean(axis=1, keepdims=True)
    return np.asarray(np.divide(loads, mean, out=np.ones_like(loads), where=mean > 0))


def _table(names: Sequence[str], rows: Iterable[Sequence[object]], chosen: int = -1) -> str:
    lines = ["<tr>" + "".join(f"<th>{name}</th>" for name in names) + "</tr>"]
    for at, row in enumerate(rows):
        cells = (f"{cell:.4f}" if isinstance(cell, float) else cell for cell in row)
        start = '<tr class="chosen">' if at == chosen else "<tr>"
        lines.append(start + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    return f"<figure><table>{''.join(lines)}</table></figure>"


def _summary(study: Study) -> str:
    before, after = study.before.balance.mean(), study.after.balance.mean()
    moved = study.plan.moved.sum() / study.plan.slot_to_expert.size
    cards = [
        ("Balance before", f"{before:.4f}", study.baseline),
        ("Balance after", f"{after:.4f}", "this plan"),
        ("Bound", f"{study.plan.bound.mean():.4f}", "no plan with these settings is better"),
        ("Slots moved", f"{moved:.1%}", study.moves if study.has_previous else "no previous plan"),
    ]
    items = "".join(
        f"<div><dt>{name}</dt><dd>{value}<small>{about}</small></dd></div>"
        for name, value, about in cards
    )
    change = f"{abs(1 - after / before):.1%} {'more' if after > before + 1e-9 else 'less'}"
    load = "Load here is the expected time in decode." if study.deployment.decode_rows else ""
    return f"""<dl>{items}</dl>
<p><b>Balance</b> is the heaviest rank's load over the mean, averaged over layers; 1 is perfect.
Every rank waits for the heaviest, which under this plan carries <b>{change}</b> than before.
That holds for the recorded traffic: other traffic, or a single small batch, is less even.
{load}</p>"""


def _spare_slots(study: Study, sweep: Sweep) -> str:
    experts = study.loads.shape[1]
    spare = [slots - experts for slots in sweep.slots]
    series = [Series("balance", "after", sweep.free)]
    advice = ""
    if sweep.grouped:
        series = [
            Series("groups kept on nodes", "after", sweep.grouped),
            Series("experts anywhere", "other", sweep.free),
        ]
        advice = " Spare slots cannot even out the nodes while groups stay on them."
    balances = series[0].values
    enough = next(at for at, value in enumerate(balances) if value <= 1.01 * min(balances))
    cost = f"{spare[enough]} spare slots, or {spare[enough] / experts:.1%} more expert memory,"
    sample = (
        f" Planned on {sweep.layers} of the layers." if sweep.layers < len(study.layers) else ""
    )
    rows = [
        (slots, slots - experts, f"+{slots / experts - 1:.1%}", *(s.values[at] for s in series))
        for at, slots in enumerate(sweep.slots)
    ]
    names = ["slots", "spare", "expert memory", *(one.name for one in series)]
    return f"""<h2>Are spare slots worth their memory?</h2>
<p>A spare slot holds one more copy of a busy expert. In prefill and training, a rank's time follows
its rows.
<b>{cost if spare[enough] else "Plans without spare slots"}</b> come within 1% of the best balance
below. Each point is a plan from scratch.{advice}{sample}</p>
{balance_chart(spare, series, "spare slots", study.deployment.slots - experts)}
{_table(names, rows, sweep.slots.index(study.deployment.slots))}"""


def _decode(study: Study, sweep: Sweep) -> str:
    experts, chosen = study.loads.shape[1], sweep.slots.index(study.deployment.slots)
    spare = [slots - experts for slots in sweep.slots]
    series = [
        Series("shared rule", "after", sweep.shared),
        Series("round robin", "before", sweep.round_robin),
    ]

    def change(values: Sequence[float]) -> str:
        ratio = values[chosen] / values[0]
        return f"<b>{abs(1 - ratio):.1%} {'longer' if ratio > 1 + 1e-9 else 'less'}</b>"

    rows = zip(sweep.slots, spare, sweep.shared, sweep.round_robin, strict=True)
    return f"""<h2>What do they gain in decode?</h2>
<p>In decode a rank's time is that of reading the experts which got any token. Round robin, which
spreads an expert's tokens over its replicas, has them all read. The shared rule picks among them.
Beside a plan with {spare[0]} spare slots, the busiest rank under yours takes {change(sweep.shared)}
with the shared rule, and {change(sweep.round_robin)} with round robin. Each point is the busiest
rank's time over the mean without replicas, in random steps of {sweep.decode_rows} choices.</p>
{balance_chart(spare, series, "spare slots", spare[chosen])}
{_table(["slots", "spare", *(one.name for one in series)], rows, chosen)}"""


def _before_and_after(before: Floats, after: Floats, x_name: str) -> str:
    highest = max(before.max(), after.max())
    charts = (
        rank_chart(Series(name, name, values.tolist()), highest, x_name)
        for name, values in (("before", before), ("after", after))
    )
    return f'<div class="pair">{"".join(charts)}</div>'


def _rank_loads(study: Study) -> str:
    before, after = _over_mean(study.before.rank_loads), _over_mean(study.after.rank_loads)
    typical = [np.sort(loads, axis=1).mean(axis=0)[::-1] for loads in (before, after)]
    worst = int(study.before.balance.argmax())
    return f"""<h2>Rank loads</h2>
<p>Each layer's ranks from heaviest to lightest, averaged over layers. The dashes mark the mean.</p>
{_before_and_after(typical[0], typical[1], "ranks, heaviest first")}
<p>Layer {study.layers[worst]}, the least even one before.</p>
{_before_and_after(before[worst], after[worst], "rank")}"""


def _expert_loads(study: Study) -> str:
    shares = _over_mean(study.loads)
    row, expert = np.unravel_index(shares.argmax(), shares.shape)
    return f"""<h2>Expert loads</h2>
<p>Each expert's load over its layer's mean. The busiest is expert {expert} of layer
{study.layers[row]}, at {shares.max():.1f} times the mean.</p>
{heat_map(shares, study.layers.tolist())}"""


def _layers(study: Study) -> str:
    layers = study.layers.tolist()
    series = [
        Series("before", "before", study.before.balance.tolist()),
        Series("after", "after", study.after.balance.tolist()),
        Series("bound", "other", study.plan.bound.tolist()),
    ]
    rows = zip(layers, *(one.values for one in series), study.plan.moved.tolist(), strict=True)
    return f"""<h2>Balance by layer</h2>
{balance_chart(layers, series, "layer")}
<details><summary>The figures for each layer</summary>
{_table(["layer", "before", "after", "bound", "slots moved"], rows)}</details>"""
