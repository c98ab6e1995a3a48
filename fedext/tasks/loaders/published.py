"""What is known of each standard image set without its files."""

from collections.abc import Sequence
from dataclasses import dataclass

_FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
    caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant
    flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree
    motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate
    poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider
    squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle
    wardrobe whale willow_tree wolf woman worm
"""


@dataclass(frozen=True)
class ImageSet:
    """A pixel, from 0 to `white`, becomes (pixel / white - mean) / sd, by the mean and sd of its channel."""

    shape: tuple[int, int, int]
    classes: Sequence[int] | Sequence[str]
    means: Sequence[float]
    sds: Sequence[float]
    white: int = 255


IMAGE_SETS = {
    "digits": ImageSet((1, 8, 8), range(10), [0], [1], white=16),
    "mnist": ImageSet((1, 28, 28), range(10), [0.1307], [0.3081]),
    "fashion-mnist": ImageSet((1, 28, 28), _FASHION, [0.286], [0.353]),
    "cifar10": ImageSet((3, 32, 32), _CIFAR10.split(), [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]),
    "cifar100": ImageSet((3, 32, 32), _CIFAR100.split(), [0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762]),
}
