"""Actors, mailboxes and supervisors on trio. Knows nothing of models."""

from creche.nursery.brood import Brood
from creche.nursery.gate import Gate
from creche.nursery.mailbox import Mailbox, MailboxFullError
from creche.nursery.restarts import Restarts
from creche.nursery.supervisor import Started, Supervisor, first_error, open_plain_nursery, open_supervisor
from creche.nursery.tree import TaskNode

__all__ = [
    "Brood",
    "Gate",
    "Mailbox",
    "MailboxFullError",
    "Restarts",
    "Started",
    "Supervisor",
    "TaskNode",
    "first_error",
    "open_plain_nursery",
    "open_supervisor",
]
