"""The user's store on a server, from PyTorch. docs/store.md describes it."""

from teletensor._store.hub import from_pretrained
from teletensor._store.loader import DataLoader
from teletensor._store.saving import load, save

__all__ = ["DataLoader", "from_pretrained", "load", "save"]
