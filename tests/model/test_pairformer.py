"""MSA Pairformer against its authors' module, with the same random weights."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.pairformer import make_reference, to_reference_inputs
from megalite import load_model, read_alignment
from megalite.config import Config
from megalite.formats.alignments import number_chains
from megalite.formats.proteins import CLS, MASK, TOKENS
from megalite.kernels.ragged import Ragged
from megalite.model import PairformerStage
from megalite.model.msa.samples import pack_alignments
from megalite.model.pairformer.released import to_theirs
from megalite.model.pairformer.settings import LETTERS, PRESETS
from tests.jobs import curve, start, train

SMALL = {"architecture": "pairformer", "num_layers": 3, "hidden_size": 24, "pair_size": 16, "num_attention_heads": 2}
PUBLISHED = {"architecture": "pairformer", **PRESETS["pairformer"]}
LETTER_IDS = [TOKENS.index(letter) for letter in LETTERS]
CONTACTS = "predicted_cb_contacts"
FILES = {"contact_head": "contact.bin", "confind_contact_head": "confind_contact.bin"}


def close(ours, theirs, **options):
    torch.testing.assert_close(torch.as_tensor(ours).float(), theirs, **{"atol": 1e-4, "rtol": 0, **options})


def perturb(model, spread):
    """Biases start at 0 and gains at 1, which would hide a mistake in their use."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    return model


def reference_of(settings):
    try:
        return make_reference(settings)
    except ImportError as error:
        pytest.skip(f"the authors' package is not installed: {error}")


def draw_rows(shape, seed=0):
    return np.random.default_rng(seed).choice([*LETTER_IDS, MASK], shape)


def pack(alignments, chain_lengths=None, labels=None):
    chain_lengths = chain_lengths or [()] * len(alignments)
    chains = [number_chains(lengths, rows.shape[1]) for rows, lengths in zip(alignments, chain_lengths, strict=True)]
    tokens = [np.pad(rows, ((0, 0), (1, 0)), constant_values=CLS) for rows in alignments]
    labels = labels and [np.pad(one, ((0, 0), (1, 0)), constant_values=-1) for one in labels]
    return pack_alignments(tokens, [0] * len(tokens), 0, labels, chains)


def run_reference(model, rows, chain_lengths=()):
    breaks = [list(itertools.accumulate(chain_lengths[:-1]))] if chain_lengths else None
    inputs = to_reference_inputs(torch.as_tensor(rows, device=model.device).long()[None])
    options = {"query_only": False, "store_msa_repr_cpu": False, "return_confind_contacts": False}
    return model(**inputs, complex_chain_break_indices=breaks, **options)


def save_as_released(model, folder):
    folder.mkdir()
    for file in ("model_cuex.bin", *FILES.values()):
        own = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if FILES.get(name.partition(".")[0], "model_cuex.bin") == file
        }
        torch.save(own, folder / file)


def load_released(model, folder):
    files = [torch.load(path, weights_only=True) for path in folder.iterdir()]
    model.load_state_dict({name: tensor for file in files for name, tensor in file.items()})
    return model


@pytest.mark.parametrize(
    ("flags", "shape", "chain_lengths", "spread"),
    [
        (SMALL, (5, 41), (), 0.1),  # wider than the table of distances
        (SMALL, (4, 20), (6, 9, 5), 0.1),
        ({**SMALL, "query_bias": False}, (3, 7), (), 0.1),
        (PUBLISHED, (4, 9), (5, 4), 0.01),
    ],
    ids=["wide", "three chains", "no query bias", "published"],
)
def test_logits_contacts_and_gradients_are_the_reference_s(flags, shape, chain_lengths, spread, device):
    ours = perturb(PairformerStage(config=Config(**flags)), spread).to(device)
    theirs = reference_of(ours.settings).to(device)
    theirs.load_state_dict(to_theirs(ours, ours.state_dict()))
    rows = draw_rows(shape)
    is_scored = np.random.default_rng(1).random(shape) < 0.3
    letters = np.random.default_rng(2).integers(len(LETTERS), size=shape)
    batch = pack([rows], [chain_lengths], [np.where(is_scored, np.take(LETTER_IDS, letters), -1)]).to(device)
    expected = run_reference(theirs, rows, chain_lengths)
    logits = expected["logits"][0][is_scored]

    states = ours.encode(batch, None)
    close(ours.logits(states)[:, LETTER_IDS], logits)
    with torch.no_grad():
        close(theirs.contact_head(ours.encode_pairs(batch).view(1, shape[1], shape[1], -1)), expected[CONTACTS])

    ours.score(states, batch["labels"])[0].mean().backward()
    F.cross_entropy(logits, torch.as_tensor(letters[is_scored], device=device)).backward()
    zeros = {name: torch.zeros_like(one) for name, one in ours.named_parameters()}
    gradients = to_theirs(ours, zeros | {name: one.grad for name, one in ours.named_parameters() if one.requires_grad})
    for name, parameter in theirs.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        close(gradients[name], expected, msg=name)
        assert (gradients[name] - expected).norm() <= 1e-3 * expected.norm() + 1e-6, name


def test_the_preset_has_the_published_size(megalite):
    assert "pairformer: 111,365,468 parameters" in megalite("plan", "--preset", "pairformer", "--gpus", 1)


def test_an_alignment_s_result_does_not_depend_on_its_neighbours(device):
    model = perturb(PairformerStage(config=Config(**SMALL)), 0.1).to(device)
    alignments = [draw_rows(shape) for shape in [(3, 9), (1, 4), (6, 1), (3, 9)]]
    chains = [(), (1, 3), (), (4, 5)]
    alone = [model.encode(pack([rows], [own]).to(device), None) for rows, own in zip(alignments, chains, strict=True)]
    close(model.encode(pack(alignments, chains).to(device), None), torch.cat(alone), atol=1e-5)


@pytest.mark.parametrize("equation", ["c(ik),c(jk)->c(ij)", "c(ki),c(kj)->c(ij)"])
def test_a_triangle_s_product_is_a_batched_matmul_that_copies_nothing(equation):
    a, b = torch.randn(2, 4, 49, requires_grad=True)
    with torch.profiler.profile() as profiler:
        torch.autograd.grad(Ragged.of([(2, 2, 7)]).product(equation, a, b), (a, b), torch.ones(4, 49))
    names = [event.name for event in profiler.events()]
    assert names.count("aten::bmm") == 3 and "aten::copy_" not in names and "aten::cat" not in names


def test_the_released_files_are_imported_and_exported_unchanged(alignments, megalite, tmp_path):
    theirs = perturb(reference_of(Config(**SMALL).freeze()), 0.1).requires_grad_(False)
    save_as_released(theirs, tmp_path / "released")
    megalite("import", tmp_path / "released", "--output", tmp_path / "run")
    ours = load_model(tmp_path / "run", "cpu")
    alignment = read_alignment(alignments / "family13.a3m")
    expected = run_reference(theirs, alignment.rows)
    close(ours.contacts(alignment), expected[CONTACTS][0])
    close(ours.embed(alignment), expected["final_msa_repr"][0, 0])

    masked = alignment.rows.copy()
    masked[0, 2] = MASK
    logits = run_reference(theirs, masked)["logits"][0, 0, 2]
    change = logits[LETTERS.index("W")] - logits[LETTERS.index(alignment.query[2])]
    close(ours.score(alignment, [f"{alignment.query[2]}3W"]), change[None])

    megalite("export", tmp_path / "run", "--output", tmp_path / "again")
    again = load_released(reference_of(ours.settings), tmp_path / "again")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)

    (tmp_path / "released/contact.bin").write_bytes(b"")
    megalite("import", tmp_path / "released", "--output", tmp_path / "bad", fails=["contact.bin"])


def test_two_phases_on_complexes_give_a_model_that_the_reference_runs(small_msa, alignments, megalite, tmp_path):
    flags = f"{small_msa} --architecture pairformer"
    train("pretrain_msa.py", tmp_path / "first", flags, "--no-query-bias")
    second = f"--pretrained {tmp_path / 'first'} --query-bias --score-query-only --train-iters 4"
    train("pretrain_msa.py", tmp_path / "second", small_msa, second)
    assert len(curve(tmp_path / "second")) == 4

    (tmp_path / "maps").mkdir()
    upper = np.triu(np.random.default_rng(0).random((26, 26)) < 0.3)
    np.savez(tmp_path / "maps/family21", contacts=upper | upper.T)
    complex_file = tmp_path / "complex.a3m"
    complex_file.write_text("#11,7\t1,1\n" + (alignments / "family13.a3m").read_text())
    alignment = read_alignment(complex_file)
    for run in (tmp_path / "first", tmp_path / "second"):
        megalite("fit-contacts", run, alignments / "family21.a3m", "--structure", tmp_path / "maps")
        megalite("export", run, "--output", run / "exported")
        ours = load_model(run, "cpu")
        theirs = load_released(reference_of(ours.settings), run / "exported").requires_grad_(False)
        theirs.turn_on_query_biasing()  # as their loader leaves it
        expected = run_reference(theirs, alignment.rows, (11, 7))
        close(ours.contacts(alignment), expected[CONTACTS][0])
        close(ours.embed(alignment), expected["final_msa_repr"][0, 0])


def test_training_reads_a_complex_s_chain_breaks(small_msa, alignments, tmp_path):
    text = (alignments / "family13.a3m").read_text()
    losses = []
    for name, header in (("whole", ""), ("broken", "#11,7\t1,1\n")):
        (tmp_path / f"{name}.a3m").write_text(header + text)
        data = f"--data-path {tmp_path / name}.a3m --split 1 --train-iters 2"
        train("pretrain_msa.py", tmp_path / name, small_msa, data, "--architecture pairformer")
        losses.append(curve(tmp_path / name)[1])
    assert abs(losses[0] - losses[1]) > 1e-5


def test_a_flag_of_the_other_model_is_never_ignored_in_silence(small_msa, tmp_path):
    output = train("pretrain_msa.py", tmp_path, small_msa, "--train-iters 1 --pair-size 8")
    assert "--pair-size has no effect" in output
    older_script = "tests/released/0.1.0/scripts/pretrain_msa.py"
    start(older_script, small_msa, "--architecture pairformer").fails_with("--architecture", "PairformerStage")
