"""Saves a run with Orbax, and restores it only for the data and the settings that it was made with."""

import hashlib
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from examples.finetune.documents import Document
from examples.llama.optimizer import State
from examples.llama.pretrained import check_unused


def fingerprint(documents: list[Document]) -> str:
    digest = hashlib.sha256()
    for tokens, labels in documents:
        digest.update(len(tokens).to_bytes(8) + tokens.tobytes() + labels.tobytes())
    return digest.hexdigest()


class Checkpoints:
    """Keeps the newest step in `out/checkpoints`. `settings` holds whatever decides the batch of each step."""

    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        folder, self.settings = out.resolve() / "checkpoints", settings
        if not folder.is_dir():
            check_unused(out)
        self.manager = ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=1))
        self.step = self.manager.latest_step() or 0
        saved = self.read(settings=ocp.args.JsonRestore())["settings"] if self.step else settings
        if changed := [name for name in settings if saved.get(name) != settings[name]]:
            raise ValueError(f"the run in {out} had other values of {' and '.join(changed)}; choose another --out")

    def read(self, **items: Any) -> Any:
        try:
            return self.manager.restore(self.step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax raises even the base class for a damaged file.
            cause = str(error).strip().splitlines()[0][:200]
            raise ValueError(f"cannot read the checkpoint {self.manager.directory}/{self.step}: {cause}") from error

    def restore(self, like: State) -> State:
        return self.read(state=ocp.args.StandardRestore(like))["state"]

    def save(self, step: int, state: State) -> None:
        """Copies the state to the host, and writes it while training goes on."""
        items = ocp.args.Composite(state=ocp.args.StandardSave(state), settings=ocp.args.JsonSave(self.settings))
        self.manager.save(step, args=items)

    def close(self) -> None:
        self.manager.close()
