"""The networks' linear and LSTM layers, which run in single precision on tiles of a fixed size during inference.

A matrix library selects its kernel by shape, and kernels round differently. In single precision that would make a
forecast depend on the other rows of its batch, so every product has the same number of rows.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from orcast.common.arrays import IndexArray

# Multiples of the kernels' block sizes, so that a row's position within its tile has no effect either.
TILE_ROW_COUNT = 48
TILE_CASE_COUNT = 12

# Added to the input, forget, cell and output gates in a padding step, so that it leaves the cell state unchanged.
_PADDING_GATE_LOGITS = torch.tensor([-1000.0, 1000.0, 0.0, 0.0])


def apply_linear(inputs: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs` @ `weights` + `bias`. In inference mode both are matrices, and the result is float32."""
    if not torch.is_inference_mode_enabled():
        outputs = inputs.to(weights.dtype) @ weights
        return outputs if bias is None else outputs + bias
    row_count, input_size = inputs.shape
    remainder = row_count % TILE_ROW_COUNT
    if 0 < remainder < row_count:  # padding only the last tile avoids a copy of `inputs`
        return torch.cat([apply_linear(part, weights, bias) for part in (inputs[:-remainder], inputs[-remainder:])])
    inputs = inputs.float().contiguous()
    if remainder:
        inputs = functional.pad(inputs, (0, 0, 0, TILE_ROW_COUNT - remainder))
    tiles = inputs.view(-1, TILE_ROW_COUNT, input_size)
    outputs = tiles.bmm(weights.float().expand(len(tiles), -1, -1)).flatten(0, 1)[:row_count]
    return outputs if bias is None else outputs.add_(bias.float())


def apply_lstm(lstm: nn.LSTM, inputs: Tensor, state: Tensor, step_counts: IndexArray) -> tuple[Tensor, Tensor]:
    """Run `lstm` for inference, in float32.

    Args:
        lstm: A one-layer LSTM.
        inputs: The inputs, with shape (cases, steps, width). It is fastest if cases are sorted by length.
        state: The initial hidden and cell states, with shape (2, cases, width).
        step_counts: The number of each case's steps that are not padding.

    Returns:
        The output at each step, and the hidden and cell states after each case's last step.
    """
    case_count, step_count, width = inputs.shape
    last_steps = torch.from_numpy(step_counts - 1)
    is_padding = torch.arange(step_count) > last_steps[:, None]
    case_padding = (0, 0, 0, -case_count % TILE_CASE_COUNT)
    inputs = functional.pad(torch.cat([inputs.float(), is_padding[..., None]], dim=2).transpose(0, 1), case_padding)
    state = functional.pad(state.float(), case_padding)
    input_weights, *other_weights = (parameter.float() for parameter in lstm.parameters())
    weights = [torch.column_stack([input_weights, _PADDING_GATE_LOGITS.repeat_interleave(width)]), *other_weights]
    outputs = torch.zeros(step_count, inputs.shape[1], width)
    cells = []
    for start in range(0, case_count, TILE_CASE_COUNT):
        cases = slice(start, start + TILE_CASE_COUNT)
        steps = slice(step_counts[cases].max())
        outputs[steps, cases], _, cell = torch.lstm(
            inputs[steps, cases].contiguous(),
            [state[:1, cases], state[1:, cases]],
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=False,
            bidirectional=False,
            batch_first=False,
        )
        cells.append(cell[0])
    final_state = torch.stack([outputs[last_steps, torch.arange(case_count)], torch.cat(cells)[:case_count]])
    return outputs[:, :case_count].transpose(0, 1), final_state
