"""All that dropgate keeps in MLflow, behind one connection."""

from dropgate.config.site import Site
from dropgate.registry.connection import Connection
from dropgate.registry.runs.listing import Listing
from dropgate.registry.runs.records import Runs
from dropgate.registry.shared_state import SharedState
from dropgate.registry.slots.ledger import Ledger
from dropgate.registry.slots.models import Models
from dropgate.registry.slots.states import States


class Registry:
    def __init__(self, site: Site | None = None) -> None:
        """With no site, the site file is read if it is ever needed, as it is not for reading a run."""
        self.connection = Connection(site)
        self.runs = Runs(self.connection)
        self.models = Models(self.connection)
        self.history = Ledger(self.connection, self.models)
        self.listing = Listing(self.connection)
        self.states = States(self.connection, self.runs, self.models, self.history)
        self.shared = SharedState(self.connection)

    @property
    def site(self) -> Site:
        return self.connection.site
