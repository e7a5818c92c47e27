import torch
from matplotlib.figure import Figure

import snn_rhythm as sr
from snn_rhythm import analysis
from snn_rhythm.analysis import plots

TRACE = analysis.Trace(
    on=torch.tensor([[True], [False], [True]]),
    spikes=torch.tensor([0.0, 0, 1]).view(3, 1, 1),
    membrane=torch.tensor([0.5, 0.5, 1.5]).view(3, 1, 1),
)


def axes():
    return Figure().subplots()


def test_each_plot_draws_its_data_on_the_axes_given():
    rhythm = plots.plot_rhythm(sr.Rhythm.from_steps([3, 2], 1), steps=4, ax=axes())
    assert rhythm.images[0].get_array().tolist() == [[1, 0, 1, 0], [1, 0, 0, 1]]
    assert plots.plot_raster(TRACE, ax=axes()).collections[0].get_offsets().tolist() == [[2, 0]]
    membrane = plots.plot_membrane(TRACE, ax=axes())
    assert [line.get_ydata().tolist() for line in membrane.lines] == [[0.5, 0.5, 1.5], [1.5]]
    assert membrane.collections[0].get_paths()[0].get_extents().intervalx.tolist() == [0.5, 1.5]
    assert plots.plot_gradient_flow({"a": torch.tensor([0.0, 2])}, ax=axes()).lines[0].get_ydata().tolist() == [None, 2]
    assert plots.plot_energy({"a": (2e-6, 0.9)}, ax=axes()).collections[0].get_offsets().tolist() == [[2, 0.9]]
    bits = plots.plot_robustness({"a": {"quantisation": {8: 0.9, 2: 0.1}}, "b": {}}, "quantisation", ax=axes())
    assert ([line.get_xydata().tolist() for line in bits.lines], bits.xaxis_inverted()) == (
        [[[8, 0.9], [2, 0.1]]],
        True,
    )
