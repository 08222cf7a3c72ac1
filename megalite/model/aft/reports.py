"""Sample replies during training."""

import numpy as np
import torch

from megalite.data.samples import Samples, pack_tokens
from megalite.inference.sampling import Sampling
from megalite.keys import derive_key
from megalite.messages import UserError
from megalite.model.aft.network import AFTStage
from megalite.model.aft.samples import SHOWN_TOKENS, AFTSamples
from megalite.model.aft.settings import AFTSettings
from megalite.mpu.grid import get_grid
from megalite.tokenizer import Tokenizer
from megalite.training.callbacks import Callback, Run


class SampleReplies(Callback):
    """`--sample-interval`"""

    def on_start(self, run: Run) -> None:
        self.last_shown = run.state.iteration
        if run.settings[AFTSettings].sample_interval and not isinstance(run.datasets.valid, Samples):
            raise UserError("--sample-interval takes its prompts from the validation set. Give one, or drop the flag.")

    def pauses_at(self, run: Run, iteration: int) -> bool:
        interval = run.settings[AFTSettings].sample_interval
        return bool(interval and iteration % interval == 0 and iteration != self.last_shown)

    def on_pause(self, run: Run) -> None:
        iteration = run.state.iteration
        if not self.pauses_at(run, iteration):
            return
        self.last_shown = iteration
        key = derive_key(run.settings.length.seed, "sample", iteration)
        valid = run.datasets.valid
        assert isinstance(valid, Samples)
        part, index = valid.locate(key % valid.num_items)
        assert isinstance(part, AFTSamples)

        prompt, truth = part.prompt_and_reply(index)
        reply = _reply(run, prompt, part.tokenizer, Sampling(top_p=0.9, seed=key >> 1))
        if run.settings[AFTSettings].dialogue:
            prompt = prompt[:-1]  # [SOS]
        texts = {"prompt": prompt, "model": reply, "truth": truth}
        lines = [f"{name:>7}: {part.tokenizer.detokenize(ids)!r}" for name, ids in texts.items()]
        run.log_text("samples", "\n".join([f"sample at iteration {iteration}", *lines]))


@torch.no_grad()
def _reply(run: Run, prompt: list[int], tokenizer: Tokenizer, sampling: Sampling) -> list[int]:
    """Each token is a whole pass through the pipeline, which suits any layout."""
    grid = get_grid()
    stage = run.trainer.stages[-1]
    assert isinstance(stage, AFTStage)
    generator = sampling.make_generator()
    text = list(prompt)
    while len(text) <= min(run.settings.network.seq_length, len(prompt) + SHOWN_TOKENS):
        batch = pack_tokens({"tokens": [np.array(text)]})
        batch.tensors["scored"] = torch.tensor([len(text) - 1])
        states = run.trainer.encode(batch.to(grid.device))
        own_pick = None
        if states is not None:
            own_pick = sampling.pick(stage.logits(states)[0].nan_to_num(), [], tokenizer, generator)
        token = grid.model.gather_objects(own_pick)[-1]
        if token is None or token == tokenizer.eos:
            break
        text.append(token)
    return text[len(prompt) :]
