"""Parakeet on onnxruntime, with its weights in int8. The first use exports it from transformers."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import PEERS, THREADS
from onnxruntime.quantization import QuantType, quantize_dynamic
from peers import onnx_model

NAME = "nvidia/parakeet-tdt-0.6b-v3"
FOLDER = PEERS / "parakeet"


class Pointwise(torch.nn.Module):
    """A convolution of one tap as a matrix product, which onnxruntime's int8 kernels do faster."""

    def __init__(self, convolution: torch.nn.Conv1d) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(convolution.weight[..., 0].T.contiguous())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x.transpose(1, 2) @ self.weight).transpose(1, 2)


class Encoder(torch.nn.Module):
    def __init__(self, model: transformers.ParakeetForTDT) -> None:
        super().__init__()
        self.encoder, self.projector = model.encoder, model.encoder_projector
        for module in (layer.conv for layer in self.encoder.layers):
            module.pointwise_conv1 = Pointwise(module.pointwise_conv1)
            module.pointwise_conv2 = Pointwise(module.pointwise_conv2)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.projector(self.encoder(features).last_hidden_state)


class Step(torch.nn.Module):
    def __init__(self, model: transformers.ParakeetForTDT) -> None:
        super().__init__()
        self.decoder, self.joint = model.decoder, model.joint

    def forward(self, frame: torch.Tensor, token: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output, after = self.decoder.lstm(self.decoder.embedding(token), (state[0], state[1]))
        return self.joint(self.decoder.decoder_projector(output), frame), torch.stack(after)


def export(module: torch.nn.Module, example: dict[str, torch.Tensor], path: Path, axes: dict[str, list[int]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        full, inputs = f"{folder}/full.onnx", tuple(example.values())
        torch.onnx.export(module.eval(), inputs, full, input_names=list(example), dynamic_axes=axes, dynamo=False)
        quantize_dynamic(full, path, op_types_to_quantize=["MatMul", "LSTM"], weight_type=QuantType.QUInt8)


class Parakeet:
    """Greedy, with the features of transformers."""

    def __init__(self) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(NAME)
        self.config = transformers.AutoConfig.from_pretrained(NAME)
        self.start = np.zeros((2, self.config.num_decoder_layers, 1, self.config.decoder_hidden_size), np.float32)
        if not (FOLDER / "step.onnx").exists():
            FOLDER.mkdir(exist_ok=True)
            model = transformers.ParakeetForTDT.from_pretrained(NAME, attn_implementation="eager")
            features = torch.zeros(1, 300, self.config.encoder_config.num_mel_bins)
            export(Encoder(model), {"features": features}, FOLDER / "encoder.onnx", {"features": [1]})
            state = torch.from_numpy(self.start)
            example = {"frame": state[0, 0, 0].clone(), "token": torch.zeros(1, 1, dtype=torch.long), "state": state}
            export(Step(model), example, FOLDER / "step.onnx", {})
        self.encoder, self.step = (onnx_model(FOLDER / f"{part}.onnx", THREADS) for part in ("encoder", "step"))

    def transcribe(self, samples: np.ndarray) -> str:
        """At 16 kHz."""
        features = self.processor.feature_extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        [[frames]] = self.encoder.run(None, {"features": features[:, :-1].numpy()})
        blank, at, state = self.config.blank_token_id, 0, self.start
        tokens = [blank]
        while at < len(frames) and len(tokens) < self.config.max_symbols_per_step * len(frames):
            [[logits]], after = self.step.run(None, {"frame": frames[at], "token": [tokens[-1:]], "state": state})
            token, duration = (int(part.argmax()) for part in np.split(logits, [self.config.vocab_size]))
            if token != blank:
                tokens, state = [*tokens, token], after
            at += max(self.config.durations[duration], token == blank)
        return self.processor.tokenizer.decode(tokens[1:], group_tokens=False)
