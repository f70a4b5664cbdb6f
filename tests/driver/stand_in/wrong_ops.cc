// Plays a compiler that gets one kind of op wrong, by editing a model's XML.
#include <map>
#include <string>
#include <vector>

#include "state.h"

namespace stand_in {
namespace {

// The text between the first `open` at or after `from`, and the next `close`. It is empty if there is no `open`.
std::string Between(const std::string& text, const std::string& open, const std::string& close, size_t from = 0) {
  const size_t found = text.find(open, from), start = found + open.size();
  return found == text.npos ? "" : text.substr(start, text.find(close, start) - start);
}

std::vector<std::string> Elements(const std::string& xml, const std::string& open, const std::string& close) {
  std::vector<std::string> elements;
  for (size_t at = xml.find(open); at != xml.npos; at = xml.find(open, at + 1)) {
    elements.push_back(" " + Between(xml, open, close, at));
  }
  return elements;
}

std::string Attribute(const std::string& element, const std::string& name) {
  return Between(element, " " + name + "=\"", "\"");
}

struct Value {
  std::string layer, port;
  std::string AsSource() const { return "from-layer=\"" + layer + "\" from-port=\"" + port + "\""; }
};

// The XML of more layers and their edges. All their ports are in f16, and have the same `dims`.
struct Additions {
  Value Add(const std::string& type, const std::string& data, const std::vector<Value>& operands) {
    const Value result{std::to_string(next_id++), std::to_string(operands.size())};
    const auto port = [&](const std::string& id) {
      return "<port id=\"" + id + "\" precision=\"FP16\">" + dims + "</port>";
    };
    layers += "<layer id=\"" + result.layer + "\" name=\"wrong_" + result.layer + "\" type=\"" + type +
              "\" version=\"opset1\"><data " + data + "/><input>";
    for (size_t i = 0; i < operands.size(); ++i) {
      layers += port(std::to_string(i));
      edges += "<edge " + operands[i].AsSource() + " to-layer=\"" + result.layer + "\" to-port=\"" + std::to_string(i) +
               "\"/>";
    }
    layers += "</input><output>" + port(result.port) + "</output></layer>";
    return result;
  }

  size_t next_id;
  std::string dims{}, layers{}, edges{};
};

}  // namespace

std::string WithWrongOps(std::string xml) {
  const std::string setting = Setting("WRONG_OP"), limit = Setting("WRONG_FROM", "0");
  if (setting.empty()) return xml;
  const std::string type = setting.substr(0, setting.find(' ')), fused = Between(setting + ".", " after ", ".");
  const std::vector<std::string> layers = Elements(xml, "<layer ", "</layer>"), edges = Elements(xml, "<edge ", ">");
  std::map<std::string, std::string> types;
  std::map<std::string, int> readers;
  std::map<std::string, bool> is_fused;
  for (const std::string& layer : layers) types[Attribute(layer, "id")] = Attribute(layer, "type");
  for (const std::string& edge : edges) ++readers[Attribute(edge, "from-layer")];
  for (const std::string& edge : edges) {
    const std::string from = Attribute(edge, "from-layer");
    is_fused[Attribute(edge, "to-layer")] |= types[from] == fused && readers[from] == 1;
  }

  Additions more{layers.size()};
  for (const std::string& layer : layers) {
    const std::string id = Attribute(layer, "id"), output = Between(layer, "<output>", "</port>");
    if (types[id] != type || Attribute(output, "precision") != "FP16" || !(fused.empty() || is_fused[id])) continue;
    more.dims.clear();
    for (const std::string& dim : Elements(output, "<dim>", "<")) more.dims += "<dim>" + dim.substr(1) + "</dim>";
    // y becomes y + |y - clamp(y, -limit, limit)|.
    const std::string broadcast = "auto_broadcast=\"numpy\"";
    const Value y{id, Attribute(output, "id")};
    const Value within = more.Add("Clamp", "min=\"-" + limit + "\" max=\"" + limit + "\"", {y});
    const Value excess = more.Add("Abs", "", {more.Add("Subtract", broadcast, {y, within})});
    const std::string right = y.AsSource(), wrong = more.Add("Add", broadcast, {y, excess}).AsSource();
    for (size_t at; (at = xml.find(right)) != xml.npos;) xml.replace(at, right.size(), wrong);
  }
  xml.insert(xml.find("</layers>"), more.layers);
  return xml.insert(xml.find("</edges>"), more.edges);
}

}  // namespace stand_in
