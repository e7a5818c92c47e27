import snn_rhythm as sr
from toy_neurons import Perfect

sr.register(state={"charge": "held"})(Perfect)
