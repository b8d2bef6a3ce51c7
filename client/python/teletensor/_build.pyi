VERSION: str
TORCH_VERSION: str

def check_torch(installed: str | None) -> None: ...
