"""What to tell someone whose run stopped part of the way through a redo."""

from snaketune.store.plan import Plan
from snaketune.store.product import Product


def with_redo_advice(message: str, plan: Plan) -> str:
    """Only once the redo has begun: before that, leaving the flag out would redo nothing."""
    asked = (name for name in plan.redo if plan.steps[name].reusable)
    stamps = (Product(plan.store, name).stamp() or {} for name in asked)
    if any(stamp.get("redone_by") == plan.run for stamp in stamps):
        return (
            f"{message} When you run it again, leave out -R or -F, or what this run has redone "
            "will be set aside and made once more."
        )
    return message
