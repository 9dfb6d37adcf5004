"""The public names of MemCNN and RevTorch, on this engine. `docs/migration.md` lists what differs."""

from . import memcnn, revtorch

__all__ = ["memcnn", "revtorch"]
