"""BERT and ESM-2 for `transformers`, with a head that reads the mean of the final states and not that of `[CLS]`.

`megalite export` copies this file beside the weights, and megalite never imports it. The models have types of their
own, so that they cannot be loaded by mistake as the usual classes, which would give other answers.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import BertConfig, BertForSequenceClassification, EsmConfig, EsmForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput


class MeanBertConfig(BertConfig):
    model_type = "mean-bert"


class MeanEsmConfig(EsmConfig):
    model_type = "mean-esm"


class MeanBertForSequenceClassification(BertForSequenceClassification):
    config_class = MeanBertConfig

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> SequenceClassifierOutput:
        states = self.bert(input_ids, attention_mask, token_type_ids, **options)[0]
        assert self.bert.pooler is not None
        logits = self.classifier(self.dropout(self.bert.pooler(_mean(states, attention_mask))))
        return _make_output(self, logits, labels)


class MeanEsmForSequenceClassification(EsmForSequenceClassification):
    config_class = MeanEsmConfig

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **options: Any
    ) -> SequenceClassifierOutput:
        states = self.esm(input_ids, attention_mask, **options)[0]
        return _make_output(self, self.classifier(_mean(states, attention_mask)), labels)


def _mean(states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """As a sequence of one token, which the usual heads then read."""
    real = torch.ones_like(states[..., :1]) if attention_mask is None else attention_mask[..., None].to(states)
    return (states * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)


def _make_output(model: Any, logits: Tensor, labels: Tensor | None) -> SequenceClassifierOutput:
    loss = None if labels is None else model.loss_function(labels=labels, pooled_logits=logits, config=model.config)
    return SequenceClassifierOutput(loss=loss, logits=logits)
