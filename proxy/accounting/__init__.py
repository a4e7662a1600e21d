"""Reservations and settlement. Every forwarded request becomes one record, however it ends.

`Books` is the process's side: the open accounts, their checkpoints, and the work that outlives a handler.
An `Account` is one request's side, and a `Gate` keeps its stream within its hold.
"""

from proxy.accounting.account import Account
from proxy.accounting.books import Books
from proxy.accounting.ticket import Ticket

__all__ = ["Account", "Books", "Ticket"]
