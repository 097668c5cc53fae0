"""The settings saved beside a model: which must agree, and which the output gets.

A setting stands if more than half of all who sent something state it. Whoever does not state it
abstains, as a bare file or an older version of the library does.
"""

import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from robustcore._files.base import Configuration, Contents, Settings, Upload
from robustcore._outcomes import Rejection, TooManyFaultsError
from robustcore._text import quote

MODEL, ADAPTER, GENERATION = "config.json", "adapter_config.json", "generation_config.json"

_Path: TypeAlias = tuple[str, ...]
_SETTING_COST = 100
_MAX_DEPTH = 5
# What honest sites differ in, while their weights mean the same.
_INCIDENTAL = re.compile(
    r"""_.* | (.*_)?(name|path|dir|version|revision|dtype|implementation|token_ids?|loss_coef)
    | (.*_)?(run|site|client|job|experiment)(_id)? | (.*_)?(uuid|timestamp|hostname)
    | .*(drop|initializer|checkpointing).* | output_(attentions|hidden_states|router_logits|scores)
    | architectures | auto_map(ping)? | custom_pipelines | transformers_weights | torchscript
    | inference_mode | use_cache | return_dict | use_bfloat16 | pretraining_tp | init_std
    | (task|problem)_type | finetuning_task | task_specific_params | (tokenizer|processor)_class
    | chunk_size_feed_forward | label2id | (eva|corda)_config | unsloth_.*
    | apply_spec_augment | mask_(time|feature)_.* | ctc_(loss_reduction|zero_infinity)
    | (max|min)_length | num_beams | do_sample | temperature | top_[kp] | early_stopping
    | (length|repetition)_penalty | no_repeat_ngram_size | forced_decoder_ids | .*suppress_tokens
    """,
    re.VERBOSE | re.DOTALL,
)
# PEFT keeps some of these as sets, which each process saves in an order of its own.
_UNORDERED = re.compile(r".*_modules|modules_to_save|target_parameters|layers_to_transform")
# A version of PEFT from before these options works as they do when off.
_OFF = {"use_rslora": "false", "alpha_pattern": "{}", "layer_replication": "null"}
# Unlike PiSSA and its kin, these leave the base model as it is.
_PLAIN_STARTS = ("false", '"gaussian"', '"eva"', '"orthogonal"')


def configuration_of(files: Mapping[str, dict[str, Any]], upload: Upload) -> Configuration:
    written: Settings = {}
    for name, config in files.items():
        written[name,] = "{}"
        for path, value in _flatten(config, (name,)):
            upload.spend(_SETTING_COST + sum(map(len, path)))
            if _UNORDERED.fullmatch(path[-1]) and isinstance(value, list):
                value = sorted({repr(item): item for item in value}.values(), key=repr)
            written[path] = json.dumps(value, sort_keys=True)
    return Configuration(written, _meaning(written))


def _flatten(config: dict[str, Any], path: _Path) -> Iterator[tuple[_Path, Any]]:
    """A part's own configuration is many settings. A table, such as ``id2label``, is one."""
    for key, value in config.items():
        is_part = isinstance(value, dict) and (
            key.endswith(("_config", "rope_scaling", "rope_parameters")) or "model_type" in value
        )
        if is_part and value and len(path) < _MAX_DEPTH:
            yield from _flatten(value, (*path, key))
        else:
            yield (*path, key), value


def _meaning(written: Settings) -> Settings:
    """The settings that give the weights their meaning, each in one spelling."""
    meaning: Settings = {}
    if (ADAPTER,) in written:
        meaning = {(ADAPTER, key): off for key, off in _OFF.items()}
    for path, text in written.items():
        if path[0] == GENERATION or any(map(_INCIDENTAL.fullmatch, path[1:])):
            continue
        match path:
            # transformers 5 gathers what earlier versions kept apart.
            case (*part, "rope_scaling") if text == "null":
                path, text = (*part, "rope_parameters", "rope_type"), '"default"'
            case (*part, "rope_scaling" | "rope_parameters", key) | (*part, "rope_theta" as key):
                path = (*part, "rope_parameters", "rope_type" if key == "type" else key)
            case (_, "init_lora_weights") if text in _PLAIN_STARTS:
                text = "true"
        meaning[path] = json.dumps(json.loads(text, parse_float=_number))
    return meaning


def _number(text: str) -> float:
    """16.0 means what 16 does. 1e308 stays as it is, and not 309 digits."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


class Vote:
    """What ``like``, if it has a configuration, or else most clients, say of each setting."""

    def __init__(self, files: Mapping[Any, Contents], like: Contents | None) -> None:
        self._files = files
        self._is_likes = bool(like and like.configuration.written)
        self._voters = [like] if like and self._is_likes else [*filter(_has_sent, files.values())]
        self._votes = _count(file.configuration.meaning for file in self._voters)
        self._agreed = self._majority(self._votes)

    def _majority(self, votes: Counter[tuple[_Path, str]]) -> Settings:
        return dict(vote for vote, count in votes.items() if 2 * count > len(self._voters))

    def _labels(self) -> set[_Path]:
        """The settings that each site fills in for itself, which have more values than half the
        clients. Were those voted on, bad clients could copy one site's and outvote the others.

        PEFT saves no key of a user's, and adapters with a ``lora_alpha`` each must not be mixed.
        """
        sent = [file.configuration.meaning for file in self._files.values() if _has_sent(file)]
        values = Counter(
            path
            for path, text in _count(sent)
            if path[0] == MODEL and not (self._is_likes and self._agreed.get(path) == text)
        )
        # Two values are a dispute, however few the clients.
        return {path for path, count in values.items() if count > max(2, len(sent) / 2)}

    def rejections(self) -> dict[Any, Rejection]:
        """The clients whose weights mean something else. Raises if there is no telling which."""
        if labels := self._labels():
            warnings.warn(
                f"{_name(min(labels))} differs from client to client, so it is not checked; if it "
                "changes what the weights mean, the clients' models do not fit together",
                stacklevel=3,
            )
        stated: defaultdict[_Path, list[int]] = defaultdict(list)
        for (path, _), count in self._votes.items():
            stated[path].append(count)
        for path, counts in stated.items():
            # Not even with all who abstain.
            if path not in labels and 2 * (sum(counts) - max(counts)) >= len(self._voters):
                raise TooManyFaultsError(
                    f"no strict majority of the {len(self._voters)} clients agree on "
                    f"{_name(path)}; give the global model's folder as like"
                )
        rejected, others = {}, "like has" if self._is_likes else "most clients have"
        for client, file in self._files.items():
            for path, text in file.configuration.meaning.items():
                if path not in labels and (wanted := self._agreed.get(path, text)) != text:
                    reason = f"has {_name(path)} as {text[:100]}, where {others} {wanted[:100]}"
                    rejected[client] = Rejection("structure", reason)
                    break
        if self._is_likes and 2 * len(rejected) > sum(map(_has_sent, self._files.values())):
            raise TooManyFaultsError("like is the odd one out", rejected)
        return rejected

    def files(self) -> dict[str, Any]:
        """The output's configuration, by file name."""
        written = self._majority(_count(file.configuration.written for file in self._voters))
        # What a folder leaves out has its default, but a bare file may hold any setting.
        bare = sum(
            not (file.configuration.written or isinstance(file.update, Rejection))
            for file in self._voters
        )
        if not written or any(
            2 * count <= len(self._voters) < 2 * (count + bare) for count in self._votes.values()
        ):
            raise ValueError(
                "a folder as output needs a configuration, and too few clients sent the same one: "
                "give the global model's folder as like, or write to a .safetensors file"
            )
        # Clients may agree on a setting, and not on how to spell it.
        kept = _meaning(written)
        written |= {path: text for path, text in self._agreed.items() if kept.get(path) != text}
        # This would name the inputs' weights as the ones to load.
        written.pop((MODEL, "transformers_weights"), None)
        files: dict[str, Any] = {}
        for path, text in sorted(written.items()):
            part = files
            for key in path[:-1]:
                part[key] = part.get(key) or {}
                part = part[key]
            part[path[-1]] = json.loads(text)
        return files


def _has_sent(file: Contents) -> bool:
    update = file.update
    return update is not None and not (isinstance(update, Rejection) and update.kind == "missing")


def _count(ballots: Iterable[Settings]) -> Counter[tuple[_Path, str]]:
    return Counter(vote for settings in ballots for vote in settings.items())


def _name(path: _Path) -> str:
    return f"{quote('.'.join(path[1:]))} in {path[0]}"
