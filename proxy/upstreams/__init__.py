"""The only HTTP client: which server gets a request, and how it gets there.

An `Outbound` goes into `Pool.send`, and a `Reply` comes out with its body unread. Until then a request may move to
another connection or another server; afterwards it never does.
"""

from proxy.upstreams.delivery import Delivery
from proxy.upstreams.failure import Failure, Fault
from proxy.upstreams.listing import ListingError
from proxy.upstreams.outbound import Outbound
from proxy.upstreams.pool import Pool
from proxy.upstreams.reply import Reply
from proxy.upstreams.upstream import Upstream

__all__ = ["Delivery", "Failure", "Fault", "ListingError", "Outbound", "Pool", "Reply", "Upstream"]
