import torch
from torch import nn

from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.tokens.pooling import Tokens
from voxlens.core.contract import Contents, Segment, Tap

HOP, OFFSET = 0.02, 0.0125


def pool_tokens(rows, lengths, max_tokens=100):
    """Frame i of row r holds 100 r + i in each of 2 bands of 3 units."""
    model = nn.Identity()
    frames = (torch.arange(20.0) + 100 * torch.arange(len(rows))[:, None])[:, None, None].expand(-1, 3, 2, -1)
    contents = Contents(
        torch.tensor(lengths), segments={"phone": [[Segment(*s) for s in row] for row in rows]}
    )
    tap = Tap("x", model, unit_axis=1, time_axis=3, hop=HOP, offset=OFFSET)
    extractor = ActivationExtractor(
        model, Contract([tap], [frames, frames + 1000], contents=lambda batch: contents)
    )
    tokens, outputs = Tokens(extractor.batches, "phone", max_tokens), []
    with extractor.use_weights() as network:
        for item in extractor.batches:
            network.stream(item, lambda activation: outputs.append(tokens.pool(activation)))
    indices, means = map(torch.cat, zip(*outputs, strict=True))
    assert means.shape[1] == 6
    labels = [tokens.names[label] for label in tokens.labels[indices]]
    return list(zip(tokens.examples[indices].tolist(), labels, means[:, 0].tolist(), strict=True))


def test_a_token_is_the_mean_of_the_frames_centered_in_its_segment():
    boundary = (200 + 320 * 3) / 16000  # Exactly the centre of frame 3.
    first = [(0.0, boundary, "a"), (boundary, 0.12, "b"), (0.12, 0.13, "between centres"), (0.2, 0.24, "a")]
    second = [(0.1, 0.4, "into the padding"), (0.3, 0.4, "in the padding")]
    expected = [(0, "a", 1.0), (0, "b", 4.0), (0, "a", 10.5), (1, "into the padding", 107.0)]
    second_batch = [(row + 2, label, mean + 1000) for row, label, mean in expected]
    assert pool_tokens([first, second], [0.4, 0.2]) == expected + second_batch


def test_subsampling_of_segments_is_deterministic():
    rows = [[(n * HOP, (n + 1) * HOP, str(n)) for n in range(20)]] * 2
    tokens = pool_tokens(rows, [0.4, 0.4], max_tokens=12)
    assert len(tokens) == 12
    assert tokens == pool_tokens(rows, [0.4, 0.4], max_tokens=12)
    assert all(mean % 100 == int(label) for _, label, mean in tokens)
