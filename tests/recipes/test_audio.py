import tarfile
from pathlib import Path

import librosa
import numpy as np
import pytest
import soundfile
import torch
from synthetic import hiss, tone, write_audio

import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.data.audio import read_audio
from snn_rhythm_recipes.enhancement import measures, pairs
from snn_rhythm_recipes.enhancement.files import denoise_file
from snn_rhythm_recipes.enhancement.network import DELAY, HOP, Denoiser
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.tasks import gsc, voxceleb1


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [("a.wav", 44_100, 2, "PCM_24"), ("a.WAV", 48_000, 1, "FLOAT"), ("a.flac", 8000, 2, "PCM_16")],
)
def test_any_format_reads_as_the_same_sound(name, rate, channels, subtype):
    path = write_audio(Path(name), np.tile(tone(440, rate=rate)[:, None], channels), rate, subtype=subtype)
    np.testing.assert_allclose(read_audio(path), tone(440), atol=1e-3)
    np.testing.assert_allclose(read_audio(path, 8000)[200:-200], tone(440)[4200:11_800], atol=1e-3)


@pytest.mark.parametrize("subtype", ["GSM610", "G721_32", "ULAW", "IMA_ADPCM"])
def test_telephone_audio_is_read_at_any_position(subtype):
    path = write_audio(Path("a.wav"), tone(440, rate=8000), 8000, subtype=subtype)
    whole = read_audio(path)
    assert np.corrcoef(whole[:16_000], tone(440))[0, 1] > 0.98
    np.testing.assert_allclose(read_audio(path, 8000, 1)[200:-200], whole[-7800:-200], atol=1e-3)


@pytest.mark.parametrize("ending", ["wav", "flac", "aiff", "au", "ogg", "mp3"])
def test_a_file_of_any_format_that_was_cut_off_is_named(ending):
    path = write_audio(Path(f"a.{ending}"), hiss(3))
    assert len(read_audio(path)) == 48_000
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(RecipeError, match="truncated"):
        read_audio(path)


@pytest.mark.parametrize("audio", [np.zeros(16_000), np.full(1, 0.5), np.full(30, 0.5)], ids=["silence", "one", "few"])
def test_silence_and_scraps_give_finite_features(audio):
    path = write_audio(Path("a.wav"), audio, 44_100)
    for compression in ("log1p", "log"):
        features = gsc.features(read_audio(path, 16_000)[None], compression)
        assert features.shape == (101, 1, 120)
        assert np.isfinite(features).all()
    assert np.isfinite(voxceleb1.features(read_audio(path))).all()


@pytest.mark.parametrize(("audio", "cause"), [(np.zeros(0), "no samples"), (np.array([0, np.nan]), "NaN")])
def test_unusable_audio_is_named(audio, cause):
    with pytest.raises(RecipeError, match=f"a.wav holds {cause}"):
        read_audio(write_audio(Path("a.wav"), audio, subtype="FLOAT"))


@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_a_keyword_does_not_depend_on_its_batch(preset):
    task = gsc.SpeechCommands(resolve("gsc", {"preset": preset, "engine": "reference"}))
    model, audio = task.build_model().eval(), np.stack([tone(500) + hiss(1), 9 * hiss(1), tone(900)])
    logits = [model(torch.from_numpy(gsc.features(part, task.options.compression))) for part in (audio, audio[:1])]
    torch.testing.assert_close(logits[0][:1], logits[1])


def test_keyword_training_is_balanced(dataset):
    train = gsc.SpeechCommands(resolve("gsc", {})).load(dataset("gsc"))["train"]
    labels = train.batch(train.training_order(np.random.default_rng(0)), np.random.default_rng(0))[1]
    found, counts = labels.unique(return_counts=True)
    assert [gsc.CLASSES[label] for label in found] == ["yes", "no", "silence", "unknown"]
    assert counts.max() - counts.min() <= 2


def test_mixing_gives_the_ratio_and_level_asked_for():
    noisy, clean = pairs.mix(tone(300), hiss(1), snr_db=-5, level_db=-20)
    assert 10 * np.log10(np.sum(clean**2) / np.sum((noisy - clean) ** 2)) == pytest.approx(-5, abs=1e-3)
    assert np.sqrt(np.mean(noisy**2)) == pytest.approx(0.1)
    assert np.isfinite(pairs.mix(np.zeros(9), np.zeros(9), 0, -20)).all()


def test_mixed_splits_share_no_speaker():
    for speaker in range(7):
        for take in range(2):
            write_audio(Path(f"speech/{speaker}-{take}.flac"), tone(300))
    splits = pairs.mixed_splits(Path("speech"), write_audio(Path("noise/a.wav"), hiss()).parent, 0.5, 10)
    speakers = [{path.name[0] for path in split.speech} for split in splits.values()]
    assert sum(map(len, speakers)) == len(set.union(*speakers)) == 7


def test_si_snr_by_hand():
    clean, error = torch.tensor([[1.0, -1, 1, -1], [1, 1, -1, -1]])[..., None]
    assert measures.si_snr(3 * (clean + 0.1 * error), clean).item() == pytest.approx(20, abs=1e-3)


def test_the_full_size_model_takes_a_training_step():
    model = Denoiser(resolve("ndns", {"preset": "paper"}))
    assert round(sum(weight.numel() for weight in model.parameters()), -3) == 954_000
    clean = torch.from_numpy(np.stack([tone(300, 0.5), tone(700, 0.5)], axis=1))
    before, optimizer = [weight.clone() for weight in model.parameters()], torch.optim.SGD(model.parameters(), 1.0)
    measures.enhancement_loss(model(clean + torch.randn_like(clean) / 20), clean, 0.001).backward()
    optimizer.step()
    assert all(
        new.isfinite().all() and not torch.equal(new, old) for new, old in zip(model.parameters(), before, strict=True)
    )

    for block in model.blocks:
        block.firing_rates = [0.5, 0.0]
    neurons = (64 + 640 + 64) + (38 + 448 + 40) + (94 + 448 + 192) + (158 + 448 + 128)
    assert measures.power_proxy(list(model.blocks)) == (320**2 + 3 * 224**2 + 10 * neurons) / 0.008


@pytest.mark.parametrize("preset", ["paper", "tuned"])
@torch.no_grad()
def test_chunks_equal_the_whole_and_neutral_filters_change_nothing(preset):
    model = Denoiser(resolve("ndns", {"preset": preset, "model.widths": [8, 6]})).eval()
    noisy, state, parts = torch.randn(40 * HOP, 2) / 10, None, []
    for chunk in noisy.split([HOP, 2 * HOP, 30 * HOP, 7 * HOP]):
        part, state = model.stream(chunk, state)
        parts.append(part)
    torch.testing.assert_close(torch.cat(parts)[DELAY:], model(noisy)[:-DELAY])
    assert (model(noisy) - noisy).abs().max() > 1e-3
    for block in model.blocks:
        block.output.weight.zero_()
    torch.testing.assert_close(model(noisy[:1001]), noisy[:1001])


def test_denoising_files(cli, dataset):
    settings = {"data_dir": dataset("ndns"), "data.seconds": 0.25, "model.widths": [6], "epochs": 1, "batch_size": 4}
    run, audio = recipes.train("ndns", settings), tone(400) + hiss(1)
    denoise_file(run, write_audio(Path("noisy.wav"), audio, subtype="FLOAT"), Path("clean.wav"), block_seconds=0.013)
    whole = recipes.load(run)(torch.from_numpy(audio)[:, None]).detach()[:, 0]
    np.testing.assert_allclose(soundfile.read("clean.wav")[0], whole, atol=1e-5)

    for index, samples in enumerate(
        [np.stack([tone(400, rate=44_100), np.zeros(44_100)], axis=1), np.full((3, 2), [0.1, 0])]
    ):
        cli("denoise", run, write_audio(Path("in.flac"), samples, 44_100, subtype="PCM_24"), f"{index}.flac")
        cleaned, rate = soundfile.read(f"{index}.flac")
        assert (cleaned.shape, rate, soundfile.info(f"{index}.flac").subtype) == (samples.shape, 44_100, "PCM_24")
        assert not cleaned[:, 1].any()
    with pytest.raises(SystemExit, match="is not overwritten"):
        cli("denoise", run, "noisy.wav", "noisy.wav")
    with pytest.raises(SystemExit, match=r"nan\.wav holds NaN"):
        cli("denoise", run, write_audio(Path("nan.wav"), np.array([np.nan]), subtype="FLOAT"), "never.wav")
    Path("cut.wav").write_bytes(Path("noisy.wav").read_bytes()[:20_000])
    with pytest.raises(SystemExit, match=r"cut\.wav is truncated"):
        cli("denoise", run, "cut.wav", "never.wav")
    assert not list(Path().glob("*never*"))
    cli("denoise", run, write_audio(Path("phone.WAV"), tone(400, rate=8000), 8000, subtype="GSM610"), "phone-clean.WAV")
    assert soundfile.info("phone-clean.WAV").frames == soundfile.info("phone.WAV").frames


def test_dnsmos_prefers_the_clean_recording(shared):

    pytest.importorskip("speechmos.dnsmos")
    with tarfile.open(shared / "data/denoise/speech_and_noise.tar.xz") as archive:
        archive.extractall(filter="data")
    clean = torch.from_numpy(read_audio(min(Path("clean").glob("*.wav"))))[:, None]
    good, bad = measures.dnsmos(clean), measures.dnsmos(clean + torch.randn_like(clean) / 20)
    assert good.keys() == {"dnsmos_ovr", "dnsmos_sig", "dnsmos_bak"}
    assert good["dnsmos_bak"] > bad["dnsmos_bak"] + 1


def test_warping_moves_each_order_of_the_features_alike():
    step, column = np.meshgrid(np.arange(5), np.arange(120), indexing="ij")
    clips = np.stack([1000 * step + column] * 2, axis=1)
    still, moved = gsc.warped(clips, np.array([1.0, 2.0]), np.array([0, 1])).transpose(1, 0, 2)
    assert np.array_equal(still, clips[:, 0])
    assert moved[:, 0].tolist() == [0, 0, 2000, 4000, 4000]
    assert moved[0, [0, 1, 2, 39, 40, 41, 42, 119]].tolist() == [0, 0, 1, 38, 40, 40, 41, 118]


@pytest.mark.parametrize("option", [{"data.stretch": 0.5}, {"data.band_shift": 5}])
def test_only_training_keywords_are_warped(dataset, option):
    plain = {"data.stretch": 0, "data.band_shift": 0}
    first, second = (gsc.SpeechCommands(resolve("gsc", each)).load(dataset("gsc")) for each in (plain, plain | option))
    for name in first:
        batches = (splits[name].batch(np.arange(3), np.random.default_rng(0))[0] for splits in (first, second))
        assert torch.equal(*batches) == (name != "train")


@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
def test_an_mp3_is_read_to_its_end_without_its_xing_frame(mode):
    """Noise at the start makes the first frames the largest, so a length guessed from them is too short."""
    audio = np.concatenate([hiss(0.3), tone(440, 2)])
    path = write_audio(Path("a.mp3"), audio, bitrate_mode=mode, compression_level=0.5)
    content = path.read_bytes()
    path.write_bytes(content[content.index(content[:2], 4) :])  # From the second frame's header on.
    assert b"Xing" not in path.read_bytes() and b"Info" not in path.read_bytes()
    found = read_audio(path)
    assert len(audio) <= len(found) < len(audio) + 2400  # The encoder's delay and padding are no longer known.
    assert np.square(found).sum() == pytest.approx(np.square(audio).sum(), rel=0.1)


@pytest.mark.parametrize("compression", ["log1p", "log"])
def test_keyword_features_are_librosas_whether_they_come_from_the_cache_or_not(dataset, compression):
    clips = gsc.SpeechCommands(resolve("gsc", {"data.compression": compression})).load(dataset("gsc"))["test"]
    noise = clips.clips[-1]  # A tone's bands hardly vary, so standardising them would magnify rounding.
    audio = librosa.util.normalize(read_audio(noise.path, 16_000, noise.position))
    power = librosa.feature.melspectrogram(y=audio, sr=16_000, n_fft=480, hop_length=160, n_mels=40, fmin=20, fmax=4000)
    bands = np.log1p(power / power.max()) if compression == "log1p" else np.log(power / power.max() + 1e-6)
    x = np.concatenate([bands, librosa.feature.delta(bands), librosa.feature.delta(bands, order=2)]).T
    expected = (x - x.mean(axis=0) * (compression == "log")) / (x.std(axis=0) + 1e-4)
    for _ in range(2):
        found = clips.batch(np.array([-1, 0]), np.random.default_rng(0))[0]
        np.testing.assert_allclose(found[:, 0], expected, rtol=1e-3, atol=1e-3)
        assert not torch.equal(found[:, 0], found[:, 1])
