from pathlib import Path

VERSION: str

def find_build_for(torch: str | None) -> Path: ...
