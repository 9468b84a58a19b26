"""A profile's federations and methods, ready to go into jobs."""

from typing import Any

from fedlib.experiments.federations.job import FederationCase
from fedlib.experiments.federations.settings import FederationProfile, FederationSetup
from fedlib.personal import Method, make_method


def federation_case(
    profile: FederationProfile, setup: FederationSetup, dataset: str, partition: str, seed: int
) -> FederationCase:
    """One federation of the setup's size and schedule, with the profile's model."""
    section = profile.personal
    of_the_comparison = {"methods", "partitions", "seed_count", "one_seed", "rounds_of"}
    fields = setup.model_dump(exclude={"evaluations", "tuned", *of_the_comparison})
    if partition != "split2":  # so that another dominance trains no other partition again
        del fields["dominance"]
    images = section.client_images.get(dataset)
    if setup.samples is None and images:
        # A client keeps 70% of `images` to train on and 30% to test on. It is dealt twice as many,
        # so that both parts are full although a validation part is held out too.
        train = round(0.7 * images)
        fields.update(samples=2 * images, train=setup.train or train, test=images - train)
    fields.update(model=section.model, batch_size=section.batch_size)
    return FederationCase(dataset=dataset, partition=partition, seed=seed, **fields)


def tuned_method(
    profile: FederationProfile, setup: FederationSetup, dataset: str, name: str, **changes: Any
) -> Method:
    """The named method with the profile's settings for this setup, and then any changes."""
    section = profile.personal
    # Each line overrides those before it.
    settings: dict[str, Any] = {"lr": section.rates.get(dataset, section.lr)}
    settings.update(section.fixed.get(name, {}))
    settings.update(setup.tuned.get(name, {}))
    settings.update(changes)
    return make_method(name, **settings)
