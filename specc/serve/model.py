"""The model that is served, as both the front and the engine read it."""

from functools import cached_property

from specc.api.backends import open_programs
from specc.errors import SpeccError
from specc.generate.interface import Interface
from specc.generate.request import longest_of, open_text
from specc.serve.grammar import Grammars
from specc.serve.settings import ServeSettings


class ServedModel:
    """A bundle or a package with its text files. It loads no rank."""

    def __init__(self, settings: ServeSettings) -> None:
        self.programs = open_programs(settings.bundle)
        self.text = open_text(self.programs, settings.tokenizer)
        self._interface: Interface | SpeccError
        try:
            self._interface = Interface(self.programs)
        except SpeccError as error:
            self._interface = error

    @property
    def generates(self) -> bool:
        return isinstance(self._interface, Interface)

    @property
    def interface(self) -> Interface:
        """The decoder's. It raises why the model does not generate, if it does not."""
        if isinstance(self._interface, SpeccError):
            raise SpeccError(self._interface.message)
        return self._interface

    @cached_property
    def longest(self) -> int:
        return longest_of(self.interface, self.text)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.text, self.interface.vocabulary)
