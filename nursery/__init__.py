"""Actors, mailboxes and supervisors on trio. Knows nothing of models."""

from creche.nursery.brood import Brood
from creche.nursery.mailbox import Mailbox, MailboxFullError
from creche.nursery.supervisor import Restarts, Started, Supervisor, open_plain_nursery, open_supervisor
from creche.nursery.tree import TaskNode

__all__ = [
    "Brood",
    "Mailbox",
    "MailboxFullError",
    "Restarts",
    "Started",
    "Supervisor",
    "TaskNode",
    "open_plain_nursery",
    "open_supervisor",
]
