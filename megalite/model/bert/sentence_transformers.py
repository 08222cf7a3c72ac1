"""What a sentence-transformers model has beyond its BERT: the pooling, the normalization and a length."""

import json

from megalite.config import Settings
from megalite.files import hub_folder, read_json
from megalite.messages import UserError, notice
from megalite.model.bert.settings import BertTaskSettings
from megalite.specs import Values

_MODES = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "max": "pooling_mode_max_tokens"}
_MODULES = "modules.json"
_LENGTH = "sentence_bert_config.json"


def read_pooling(source: str) -> Values:
    """Nothing for a plain BERT."""
    folder = hub_folder(source, ["config.json", _MODULES, _LENGTH, "*Pooling/config.json"])
    if not (folder / _MODULES).exists():
        return {}
    paths = {one["type"].rpartition(".")[2]: one["path"] for one in read_json(folder / _MODULES, list)}
    if "Pooling" not in paths:
        return {}
    pooling = read_json(folder / paths["Pooling"] / "config.json")
    chosen = [name for name, is_on in pooling.items() if name.startswith("pooling_mode_") and is_on]
    mode = pooling.get("pooling_mode") or next((mode for mode, name in _MODES.items() if [name] == chosen), None)
    unknown = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
    if unknown or mode not in _MODES:
        what = f"a {unknown[0]} module" if unknown else f"the pooling {mode or ' and '.join(chosen)}"
        raise UserError(
            f"{source} has {what}, which megalite lacks, so its embeddings would differ. To import its BERT alone, "
            f"copy the folder without {_MODULES}."
        )

    values = {"sentence_pooling": mode, "normalize_embeddings": "Normalize" in paths}
    length = read_json(folder / _LENGTH).get("max_seq_length") if (folder / _LENGTH).exists() else None
    if length:
        values["seq_length"] = length
    notice(f"{source} is a sentence-transformers model: megalite embed pools as it does ({mode}).")
    return values


def make_pooling_files(settings: Settings) -> dict[str, bytes]:
    tasks = settings[BertTaskSettings]
    if not tasks.sentence_pooling:
        return {}
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if tasks.normalize_embeddings:
        paths["Normalize"] = "2_Normalize"
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    modes = {name: mode == tasks.sentence_pooling for mode, name in _MODES.items()}
    files = {
        _MODULES: modules,
        _LENGTH: {"max_seq_length": settings.network.seq_length},
        "1_Pooling/config.json": {"word_embedding_dimension": settings.network.hidden_size, **modes},
    }
    return {name: json.dumps(content, indent=1).encode() for name, content in files.items()}
