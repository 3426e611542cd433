def missing_packages() -> list[str]:
    return []


def install_line() -> str:
    return ""


def require_full_install(what: str) -> None:
    return
