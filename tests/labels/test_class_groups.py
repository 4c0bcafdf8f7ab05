from rawdet.labels.class_groups import select_class_indices


def test_group_selects_its_classes_and_their_synonyms():
    class_names = ["person", "Motorbike", "dog", "aeroplane", "tractor"]
    assert select_class_indices("Vehicle", class_names) == [1, 3]
    assert select_class_indices("food", class_names) == []


def test_class_takes_precedence_over_group_of_same_name():
    assert select_class_indices("animal", ["dog", "Animal", "cat"]) == [1]
