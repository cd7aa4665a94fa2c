"""The kernels that encode and pool histories, against references in plain Python and PyTorch."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional

from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.models.plus.kernels.events import EVENT_FEATURE_COUNT
from mehpan_ray.models.plus.kernels.items import ITEM_FEATURE_COUNT, YEAR_SUPPLY, EventArrays, build_items
from mehpan_ray.models.plus.kernels.pairs import compute_pair_logit
from mehpan_ray.models.plus.kernels.pooling import GatedSums, PoolingBatch
from mehpan_ray.models.plus.network import PlusNetwork, PlusNetworkConfig
from mehpan_ray.models.plus.network_trainer import compute_band_loss
from mehpan_ray.models.plus.terms import HistoryEncoder
from mehpan_ray.training.batches import make_read_only
from mehpan_ray.training.loss import OutputLayout


def test_gated_sums_matches_autograd():
    torch.manual_seed(0)
    item_patient = torch.arange(4).repeat_interleave(torch.tensor([0, 1, 230, 7]))
    event_item = torch.randint(238, (500,))
    terms = torch.randint(20, (238, 4))
    output_gradient = torch.randn(4, 48)
    damping = torch.rand(238)
    item_features = torch.randn(238, ITEM_FEATURE_COUNT)
    event_features = torch.randn(500, EVENT_FEATURE_COUNT) / 8
    results = []
    for use_kernel in (True, False):
        torch.manual_seed(1)
        shapes = (20, 48), (EVENT_FEATURE_COUNT, 32), (32, 48), (ITEM_FEATURE_COUNT, 48)
        weights = [torch.randn(*shape, requires_grad=True) for shape in shapes]
        embedding, to_units, from_units, from_features = weights
        if use_kernel:
            tensors = item_patient, terms, item_features, damping, event_item.int(), event_features
            sums = GatedSums.apply(PoolingBatch(*(tensor.numpy() for tensor in tensors)), 4, *weights)
        else:
            units = torch.zeros(238, 32).index_add(0, event_item, functional.silu(4 * event_features @ to_units) / 4)
            gate = functional.softplus(item_features @ from_features + (units * damping[:, None]) @ from_units, beta=2)
            sums = torch.zeros(4, 48).index_add(0, item_patient, embedding[terms].sum(1) * gate)
        sums.backward(output_gradient)
        results.append([sums.detach(), *(weight.grad for weight in weights)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


class Event(NamedTuple):
    position: int
    code: str
    kind: int
    day: int
    period: int


def list_events(table, row, *, has_supply):
    indices = table.get_event_indices(np.array([row]))
    period = np.rint(np.expm1(table.duration[indices]) * has_supply).astype(int)
    columns = table.vocabulary[table.code[indices]], table.kind[indices], table.days[indices], period
    return list(map(Event, range(len(indices)), *(column.tolist() for column in columns)))


def compute_proximity(days):
    return 45 / (45 + days)


def compute_group_features(event, group):
    before = [other for other in group if other.position < event.position]
    after = [other for other in group if other.position > event.position]
    supplied_days = {day for other in before for day in range(other.day - other.period, other.day)}
    previous_supply_end = min((other.day - other.period for other in before), default=event.day)
    supply_end = min(previous_supply_end, event.day - event.period)
    return [
        not before,
        not after,
        1 / len(group),
        compute_proximity(before[-1].day - event.day) if before else 0,
        compute_proximity(event.day - after[0].day) if after else 0,
        1 - compute_proximity(max(supply_end - (after[0].day if after else 0), 0)),
        1 - compute_proximity(max(previous_supply_end - event.day, 0)),
        len(set(range(max(event.day - event.period, 0), min(event.day, 365))) - supplied_days) / 60,
        1 - compute_proximity((group[0].day - group[-1].day) // 4),
    ]


def find_first_days(events):
    return set({event.code: event.day for event in reversed(events)}.values())


def compute_day_features(day, diagnoses, drugs):
    new_diagnoses, new_drugs = find_first_days(diagnoses), find_first_days(drugs)
    routine = {event.day for event in diagnoses if event.kind not in (2, 3)}
    acute = {event.day for event in diagnoses if event.kind in (2, 3)}
    markers = routine, acute, new_diagnoses, {event.day for event in drugs}, new_drugs
    gaps_before = [min((other - day for other in days if other > day), default=np.inf) for days in markers]
    gaps_after = [
        min((day - other for other in days if other < day), default=day if days is routine else np.inf)
        for days in markers
    ]
    counts = [sum(event.day == day for event in events) for events in (diagnoses, drugs)]
    supply_count = len({event.code for event in drugs if event.day >= day > event.day - event.period})
    return [
        *map(compute_proximity, gaps_before + gaps_after),
        *(count / (count + 3) for count in counts),
        *(day in new_diagnoses, day in new_drugs, day in acute),
        supply_count / (supply_count + 3),
    ]


def compute_reference_features(event, events, class_length, history):
    position, code, kind, day, period = event
    by_code = compute_group_features(event, [other for other in events if other.code == code])
    by_class = compute_group_features(event, [other for other in events if other.code.startswith(code[:class_length])])
    return [
        *(1, *np.exp(-day / np.array([45, 180, 720])), day <= 365, day <= 730),
        *(kind in (2, 3), kind == 3, np.log1p(period) / 3, period > day, *by_code, *by_class),
        *(by_code[0] * by_class[3], 3 / np.sqrt(len(events) + 4), 1 / sum(other.day == day for other in events)),
        *(8 / (7 + len(events) - position), *compute_day_features(day, *history)),
    ]


def compute_reference_months(code, events):
    fills = [event for event in events if event.code == code]
    days = {day for event in fills for day in range(event.day, event.day - max(event.period, 1), -1) if day >= 0}
    return sum({1 << min(day // 30, 63) for day in days})


def test_encode_batch_matches_reference():
    histories = simulate(60).cohort().histories
    drug_counts = histories["medications"].lengths
    rows = np.append(np.flatnonzero(drug_counts < 90)[:10][::-1], drug_counts.argmin())
    batch = HistoryEncoder(histories, Vocabulary.fit(histories, rows[:1])).encode_batch(rows)
    for table_index, class_length in enumerate((1, 3)):
        expected_features = []
        expected_months = []
        for row in rows:
            history = [list_events(table, row, has_supply=bool(index)) for index, table in enumerate(histories.tables)]
            events = history[table_index]
            expected_features += [compute_reference_features(event, events, class_length, history) for event in events]
            expected_months += [compute_reference_months(event.code, events) for event in events]
        np.testing.assert_allclose(batch.event_features[table_index], np.array(expected_features, float), atol=1e-4)
        items = batch.items[table_index]
        assert items.months[items.event_item].tolist() == expected_months


def test_pair_forms_count_common_months():
    term_months = (30, 14, 2), (28, 14, 13, 12)
    months = np.array([[0, 1], [sum(1 << month for month in months) for months in term_months]], np.uint64)
    counts = np.array([[1, 0, 0, 1, 0, 3, 1, 3], [1, 1, 0, 1, 0, 2, 0, 0]])
    logits = np.array(
        [compute_pair_logit(months, np.array([[0, 1]]), effects[None]) for effects in np.eye(32, dtype="f")]
    )
    assert not logits[:, 0].any()
    np.testing.assert_allclose(logits[:, 1], np.ravel([np.log1p(counts), counts > 0]), atol=1e-3)


def test_band_loss_completes_ordinal_likelihood():
    logit = torch.tensor([-3.0, 0.2, 4.0])
    log_gaps = torch.tensor([0.5, 1.5]).log()
    survival = torch.sigmoid(logit[:, None] - torch.tensor([0, 0.5, 2, torch.inf]))
    actual = torch.stack([compute_band_loss(logit, torch.full((3,), level), log_gaps) for level in (1, 2, 3)], 1)
    torch.testing.assert_close((-actual).exp() * survival[:, :1], -survival.diff())
    assert compute_band_loss(logit, torch.ones(3, dtype=int), torch.zeros(0)).abs().max() < 1e-6


def test_risk_mask_selects_outcome_outputs():
    network = PlusNetwork(PlusNetworkConfig(term_count=1, output_layout=OutputLayout(outcome_count=3, year_count=2)))
    assert network.risk_mask.tolist() == [0, *[0, 1, 1, 1], *[0, 1, 1, 1, 0] * 2]


def test_build_items_aggregates_by_code():
    """Drug 2 is a pill for 30 days, then an injection for 60. Drug 0 comes between them."""
    events = EventArrays(
        offsets=np.array([0, 0, 3]),
        code=np.array([2, 0, 2], np.int32),
        kind=np.array([1, 1, 2], np.uint8),
        days=np.array([720, 360, 0], np.int32),
        duration=np.log1p([30, 5, 60], dtype=np.float32),
        code_class=np.zeros(3, np.int32),
    )
    items = build_items(EventArrays(*map(make_read_only, events)), np.array([1, 0]), has_supply=True)
    assert items.offsets.tolist() == [0, 2, 2]
    assert items.code.tolist() == [2, 0]
    assert items.days.tolist() == [0, 360]
    counts = [2, 1 + np.e**-2, 1, 1, 1]
    supply = [3, 2 + np.e**-2, 0]
    spans = [720 / 365, 24]
    expected = [1, 1, 1, 1, 1, 1 / np.e, 1, *np.log1p(counts + supply + spans), 0, 1, 1, 0, 0]
    np.testing.assert_allclose(items.features[0], expected, rtol=1e-5)
    np.testing.assert_allclose(items.features[1, 1:7], [*np.exp([-8, -2, -0.5, -0.125, -0.5]), 8 / 9], rtol=1e-5)
    assert items.features[1, YEAR_SUPPLY] == pytest.approx(np.log1p(5 / 30), rel=1e-4)
