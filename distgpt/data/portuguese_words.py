"""The words of the built-in corpus, grouped so that any choice within a group makes sense."""

from typing import NamedTuple

# A word that agrees with a noun has four forms, in this order. A verb has a singular and a plural.
MASCULINE, FEMININE, MASCULINE_PLURAL, FEMININE_PLURAL = range(4)
Forms = tuple[str, ...]


def _forms(text: str) -> Forms:
    return tuple(text.split("/"))


def _inflect(*words: str) -> tuple[Forms, ...]:
    """Regular words are given in the masculine singular, and the others as "m/f/m plural/f plural"."""

    def regular(word: str) -> Forms:
        feminine = word[:-1] + "a" if word.endswith("o") else word
        return word, feminine, word + "s", feminine + "s"

    return tuple(_forms(word) if "/" in word else regular(word) for word in words)


THE = _forms("o/a/os/as")
A = _forms("um/uma")
POSSESSIVES = _inflect("meu/minha/meus/minhas", "seu/sua/seus/suas", "nosso")
PEOPLE = _inflect(
    *("menino", "aluno", "médico", "moço", "garoto", "jovem/jovem/jovens/jovens"),
    *("professor/professora/professores/professoras", "cantor/cantora/cantores/cantoras"),
)
RELATIVES = _inflect("amigo", "vizinho", "primo", "tio", "filho", "irmão/irmã/irmãos/irmãs")
NAMES = {
    MASCULINE: ("João", "José", "Pedro", "André", "Antônio", "Tomás"),
    FEMININE: ("Ana", "Maria", "Júlia", "Cecília", "Lúcia", "Helena"),
}


class Noun(NamedTuple):
    gender: int
    singular: str
    plural: str


def _nouns(text: str) -> tuple[Noun, ...]:
    """Each noun comes with its article, and with its plural unless that only adds an s."""
    nouns = []
    for entry in text.split(", "):
        article, word = entry.split()
        singular, _, plural = word.partition("/")
        nouns.append(Noun(THE.index(article), singular, plural or singular + "s"))
    return tuple(nouns)


class Activity(NamedTuple):
    """A verb, the things it is done to, what they can be like, and where or how it is done."""

    infinitive: str
    present: Forms
    past: Forms
    things: tuple[Noun, ...]
    qualities: tuple[Forms, ...]
    settings: tuple[str, ...]


_ENDINGS = {"ar": ("a", "am", "ou", "aram"), "er": ("e", "em", "eu", "eram"), "ir": ("e", "em", "iu", "iram")}
_IRREGULAR = {"ler": ("lê", "leem", "leu", "leram")}


def _activity(verb: str, things: str, qualities: str, settings: str) -> Activity:
    forms = _IRREGULAR.get(verb) or tuple(verb[:-2] + ending for ending in _ENDINGS[verb[-2:]])
    return Activity(
        verb, forms[:2], forms[2:], _nouns(things), _inflect(*qualities.split()), tuple(settings.split(", "))
    )


ACTIVITIES = tuple(
    _activity(*row)
    for row in (
        ("comer", "o bolo, o pastel/pastéis, o pão/pães, a torta", "gostoso quente", "na cozinha, na feira"),
        ("beber", "o suco, o chá, o café, a limonada", "gelado doce", "na varanda, na praia"),
        ("ler", "o livro, o conto, a revista, a história", "antigo famoso", "no ônibus, na escola"),
        ("escrever", "a carta, o bilhete, o poema, o texto", "longo curto", "na sala, à mão"),
        ("comprar", "a camisa, o chapéu, o relógio, a bolsa", "novo barato", "no centro, na loja"),
        ("vender", "o carro, a moto, o violão/violões, o sofá", "velho usado", "na feira, no bairro"),
        ("lavar", "o prato, a panela, a xícara, o copo", "sujo grande", "na pia, com sabão"),
        ("pintar", "a parede, a porta, o muro, o portão/portões", "velho alto", "de azul, de verde"),
        ("limpar", "a mesa, o fogão/fogões, a janela, o piso", "sujo antigo", "com calma, sem pressa"),
        ("plantar", "a árvore, a flor/flores, o ipê, a muda", "bonito pequeno", "no jardim, no quintal"),
        ("ouvir", "a música, a canção/canções, o samba, o forró", "alegre triste", "no rádio, no carro"),
        ("servir", "a sopa, o lanche, o peixe, a salada", "leve gostoso", "no almoço, no jantar"),
        ("guardar", "a chave, a foto, o mapa, o caderno", "antigo novo", "na gaveta, no armário"),
        ("visitar", "o museu, a igreja, a cidade, a praça", "bonito famoso", "nas férias, no verão"),
        ("desenhar", "o gato, o leão/leões, a onça, a arara", "enorme lindo", "no papel, a lápis"),
    )
)

# A journey's verb decides the preposition, which merges with the article of the place.
JOURNEYS = (
    (_forms("foi/foram"), _forms("ao/à")),
    (_forms("chegou/chegaram"), _forms("ao/à")),
    (_forms("voltou/voltaram"), _forms("do/da")),
    (_forms("saiu/saíram"), _forms("do/da")),
    (_forms("passou/passaram"), _forms("pelo/pela")),
    (_forms("entrou/entraram"), _forms("no/na")),
)
PLACES = _nouns("o mercado, o parque, o cinema, o banco, a escola, a padaria, a farmácia, a estação/estações")
TIMES = ("de manhã", "à tarde", "à noite", "no sábado", "no domingo", "bem cedo")


class Mood(NamedTuple):
    """How someone feels, why, and what they do about it."""

    adjective: Forms
    causes: tuple[Forms, ...]
    reactions: tuple[Forms, ...]


def _mood(adjective: str, causes: str, reactions: str) -> Mood:
    def phrases(text: str) -> tuple[Forms, ...]:
        parts = (phrase.split(" ", 1) for phrase in text.split(", "))
        return tuple(tuple(f"{verb} {rest}" for verb in _forms(verbs)) for verbs, rest in parts)

    return Mood(_inflect(adjective)[0], phrases(causes), phrases(reactions))


MOODS = (
    _mood("cansado", "correu/correram muito, dormiu/dormiram mal", "dormiu/dormiram cedo, foi/foram deitar"),
    _mood("animado", "ganhou/ganharam o jogo, viu/viram o mar", "cantou/cantaram alto, deu/deram uma festa"),
    _mood("nervoso", "perdeu/perderam o trem, errou/erraram a rua", "pediu/pediram ajuda, tomou/tomaram chá"),
    _mood(
        "resfriado", "tomou/tomaram chuva, passou/passaram frio", "ficou/ficaram em casa, tomou/tomaram sopa"
    ),
)
# Not adjectives: gender across a verb is the last thing a small model learns, so only the moods ask for it.
HINDRANCES = ("com sono", "sem tempo", "sem ânimo")

# Clauses with no subject to agree with, which suit any activity.
PAST_DAYS = ("ontem", "anteontem")
FUTURE_DAYS = ("amanhã", "mais tarde")
MOMENTS = ("amanheceu", "anoiteceu", "a chuva parou", "a aula acabou", "o sol saiu")
CONDITIONS = ("der tempo", "for possível", "tudo der certo", "não chover")
CHANCES = ("sobrou tempo", "era feriado", "ainda era cedo", "era domingo")
OBSTACLES = ("faltou tempo", "era tarde", "não deu tempo", "já era noite")
