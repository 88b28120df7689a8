"""The registry of architecture adapters, keyed by the `model_type` of a transformers config."""

from typing import Any

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.core.errors import VoxlensError
from voxlens.core.registry import Registry


def _validate_adapter(model_type: str, adapter_class: Any) -> type[ArchitectureAdapter]:
    if not (isinstance(adapter_class, type) and issubclass(adapter_class, ArchitectureAdapter)):
        raise VoxlensError(
            f"The adapter for model_type={model_type!r} is {adapter_class!r}. "
            "It must be a subclass of voxlens.adapters.ArchitectureAdapter."
        )
    return adapter_class


ADAPTERS = Registry(
    "architecture",
    "voxlens.adapters",
    {
        "wav2vec2": "voxlens.adapters.wav2vec2:Wav2Vec2Adapter",
        "hubert": "voxlens.adapters.wav2vec2:Wav2Vec2Adapter",
        "wavlm": "voxlens.adapters.wav2vec2:Wav2Vec2Adapter",
        "data2vec-audio": "voxlens.adapters.wav2vec2:Wav2Vec2Adapter",
        "wav2vec2-bert": "voxlens.adapters.wav2vec2_bert:Wav2Vec2BertAdapter",
        "wav2vec2-conformer": "voxlens.adapters.wav2vec2:ConformerAdapter",
        "unispeech": "voxlens.adapters.wav2vec2:Wav2Vec2Adapter",
        "unispeech-sat": "voxlens.adapters.wav2vec2:Wav2Vec2Adapter",
        "sew": "voxlens.adapters.wav2vec2:SEWAdapter",
        "whisper": "voxlens.adapters.whisper:WhisperAdapter",
        "moonshine": "voxlens.adapters.moonshine:MoonshineAdapter",
        "parakeet_ctc": "voxlens.adapters.parakeet:ParakeetAdapter",
        "parakeet_rnnt": "voxlens.adapters.parakeet:ParakeetAdapter",
        "parakeet_tdt": "voxlens.adapters.parakeet:ParakeetAdapter",
        "parakeet_encoder": "voxlens.adapters.parakeet:ParakeetAdapter",
        "speecht5": "voxlens.adapters.speecht5:SpeechT5Adapter",
        "audio-spectrogram-transformer": "voxlens.adapters.spectrogram_transformer:ASTAdapter",
        "mimi": "voxlens.adapters.mimi:MimiAdapter",
        "encodec": "voxlens.adapters.encodec:EncodecAdapter",
        "dac": "voxlens.adapters.dac:DacAdapter",
        "qwen2_audio": "voxlens.adapters.audio_towers:Qwen2AudioAdapter",
        "qwen2_audio_encoder": "voxlens.adapters.audio_towers:Qwen2AudioAdapter",
        "voxtral": "voxlens.adapters.audio_towers:AudioTowerAdapter",
        "voxtral_encoder": "voxlens.adapters.audio_towers:AudioTowerAdapter",
    },
    _validate_adapter,
)
