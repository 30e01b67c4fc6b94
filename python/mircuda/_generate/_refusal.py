"""How a faster way of generating says that it does not apply."""


class Refusal(Exception):
    """Raised before anything visible has happened, so that a slower way can take over."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
