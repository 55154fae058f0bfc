"""Extract indicator attributes from tags or text, and select those that predict binary choices."""

from choicezoo.attributes.indicators import AttributesWarning
from choicezoo.attributes.selection import Selection, select
from choicezoo.attributes.tags import from_tags
from choicezoo.attributes.text import from_text

__all__ = ["AttributesWarning", "Selection", "from_tags", "from_text", "select"]
