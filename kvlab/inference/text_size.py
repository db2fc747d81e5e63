"""SHIM"""

from kvlab.inference.context import MAX_TEXT_BYTES as MAX_TEXT_BYTES
from kvlab.inference.context import check_text_size as check_text_size
