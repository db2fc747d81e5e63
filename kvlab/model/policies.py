"""SHIM"""

from kvlab.model.cache_spec import check_policy as check_policy
from kvlab.model.cache_spec import require_evicting_layers as require_evicting_layers
from kvlab.model.cache_spec import require_softmax as require_softmax
from kvlab.model.cache_spec import softmax_layers as softmax_layers
